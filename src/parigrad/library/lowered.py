"""The ops that exist only after legalization, and how to make and read them."""

from parigrad.core.dtypes import widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes import if_at_least, is_same, is_sized, oblivious
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS, Node, constant, define_lowered_op
from parigrad.graph.schema import MARK, POSITIVE, STRING, Attr, instance_of, one_of
from parigrad.ir.layout import Layout
from parigrad.ir.specs import REDUCTIONS, AnySpace, Space
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import COPY
from parigrad.ops.sources import CONSTANT, IOTA, SIZE


def stays_inside(layout: Layout, size: int) -> bool:
    reaches = [(extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    first, last = (layout.offset + sum(end(reach, 0) for reach in reaches) for end in (min, max))
    return not layout.size or (first >= 0 and last < size)


def _check_view(x: Node, layout: Layout) -> None:
    if not stays_inside(layout, x.size):
        raise ShapeError(f"view: {layout} does not fit in its operand, {x.type}.")


def _check_space(x: Node, space: AnySpace, **_: object) -> None:
    if space.size != x.size:
        raise ShapeError(f"{space} does not fit its operand, {x.type}.")


_ANY_SPACE = Attr("a Space or a RaggedSpace", lambda x: isinstance(x, AnySpace), is_stored=False)

# Any chain of reshapes, permutations, slices and broadcasts that strides can express, over its input's flat order.
VIEW = define_lowered_op(
    "view",
    "view",
    lambda x, layout: (layout.shape, x.dtype),
    operands="x",
    attrs={"layout": instance_of(Layout)},
    check=_check_view,
)
# Reduces its input, read as `space` [outer, length, inner], by `how`. If it is `ordered`, every device combines the
# elements in one order, which ir/combine.py defines.
REDUCE = define_lowered_op(
    "reduce",
    "reduce",
    lambda x, how, space: ((space.outer, space.inner), x.dtype),
    operands="x",
    attrs={"how": one_of(*REDUCTIONS), "space": _ANY_SPACE, "ordered": MARK},
    check=_check_space,
)
# Sums the columns of its input, read as `space` [rows, length, 1], over each `row_tile` rows. The last may be fewer.
PARTIAL_COLUMN_SUM = define_lowered_op(
    "partial_column_sum",
    "reduce",
    lambda x, space, row_tile: ((oblivious(ceil_div(space.outer, row_tile)), space.length), x.dtype),
    operands="x",
    attrs={"space": instance_of(Space), "row_tile": POSITIVE},
    check=_check_space,
)
# Runs `op` in NumPy: the last resort.
HOST = define_lowered_op(
    "host",
    "opaque",
    lambda *values, op, attrs, type: type,
    operands="values*",
    attrs={"op": STRING, "attrs": instance_of(tuple), "type": instance_of(ArrayType)},
    check=lambda *values, op, attrs, type: OPS[op].verified_types(values, dict(attrs)),
)

LONGEST_LONE_ROW, LONGEST_COLUMN = 4096, 512
_MAX_STACKED_VIEWS = 3  # Every kernel that reads a stack of views works through all of it.


def as_view(node: Node) -> tuple[Node, Layout]:
    return (node.inputs[0], node.attrs["layout"]) if node.op is VIEW else (node, Layout.contiguous(node.shape))


def is_one_element(view: Node) -> bool:
    """Whether a view picks one element of a larger array. Its argument points there, so the kernel can be shared."""
    return view.inputs[0].size > 1 and all(stride == 0 for _, stride in view.attrs["layout"].runs())


def fits_rows(rows: int, length: int) -> bool:
    """Whether one program for each row leaves enough programs. It depends on shapes alone, because it orders sums."""
    return length <= LONGEST_LONE_ROW or (rows >= 64 and length <= 1 << 18)


def if_worth_tiling(space: Space, chosen: int, otherwise: int) -> int:
    """`chosen` for a sum of columns that is too large to stay in a cache, or too long for one stage."""
    _, rows, length = space
    if_many = if_at_least(rows, LONGEST_COLUMN + 1, chosen, if_at_least(1 << 15, rows * length, otherwise, chosen))
    return if_at_least(rows, 64, if_many, otherwise)


def may_sum_by_row_tiles(how: str, space: AnySpace) -> bool:
    """Whether a sum of columns is worth tiling at some of its sizes, and a program has room for a row of totals."""
    if how != "sum" or not isinstance(space, Space) or space.outer != 1:
        return False
    is_worth, length = if_worth_tiling(space, 1, 0), space.inner
    if not (is_sized(is_worth) or is_worth):
        return False
    return length >= 32 and (length <= 2048 or (length <= 8192 and length % 4 == 0))


def is_ordered(node: Node) -> bool:
    """Whether a reduction or a call must keep to the one order of arithmetic that all devices have."""
    return "ordered" in node.attrs


def is_free(node: Node) -> bool:
    """Whether the node costs so little that each kernel that reads it computes it anew."""
    if node.op is CAST:
        return node.dtype is widened(node.inputs[0].dtype)
    return node.op is VIEW or node.op is CONSTANT or node.op is IOTA or node.op is SIZE


def viewed(base: Node, layout: Layout) -> Node:
    is_base = len(layout.shape) == base.ndim and all(map(is_same, layout.shape, base.shape))
    return base if is_base and layout.is_whole(base.size) else VIEW(base, layout=layout)


def reshaped(x: Node, shape: Shape) -> Node:
    base, layout = as_view(x)
    if (direct := layout.reshaped(shape)) is not None:
        return viewed(base, direct)
    stacked = 1
    while base.op is VIEW:
        base, stacked = base.inputs[0], stacked + 1
    return viewed(x if stacked < _MAX_STACKED_VIEWS else COPY(x), Layout.contiguous(shape))


def permuted(x: Node, axes: tuple[int, ...]) -> Node:
    base, layout = as_view(x)
    return viewed(base, layout.permuted(axes))


def sliced(x: Node, axis: int, start: int, length: int) -> Node:
    base, layout = as_view(x)
    return viewed(base, layout.sliced(axis, start, length, 1))


def zeros(shape: Shape, like: Node) -> Node:
    return viewed(constant(0, like.dtype, like.device), Layout(shape, (0,) * len(shape)))
