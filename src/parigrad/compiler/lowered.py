"""The ops that exist only after legalization, and the shapes that a row kernel can take."""

from parigrad.kernels.layout import Layout
from parigrad.ops.registry import Node, Op

# Any chain of reshapes, permutations, slices and broadcasts that strides can express, over its input's flat order.
VIEW = Op("view", "view", lambda x, layout: (layout.shape, x.dtype))
# Reduces its input, read as `space` [outer, length, inner], by `how`.
REDUCE = Op("reduce", "reduce", lambda x, how, space: ((space.outer, space.inner), x.dtype))
# Runs `op` in NumPy: the last resort.
HOST = Op("host", "opaque", lambda *inputs, op, attrs, type: type)

LONGEST_LONE_ROW = 4096


def as_view(node: Node) -> tuple[Node, Layout]:
    return (node.inputs[0], node.attrs["layout"]) if node.op is VIEW else (node, Layout.contiguous(node.shape))


def is_one_element(view: Node) -> bool:
    """Whether a view picks one element of a larger array. Its argument points there, so the kernel can be shared."""
    return view.inputs[0].size > 1 and all(stride == 0 for _, stride in view.attrs["layout"].runs())


def fits_rows(rows: int, length: int) -> bool:
    """Whether one task for each row leaves enough tasks. It depends on shapes alone, because it orders sums."""
    return length <= LONGEST_LONE_ROW or (rows >= 64 and length <= 1 << 18)
