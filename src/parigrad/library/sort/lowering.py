"""Sorts take the form [rows, length]. A row that one program can hold takes one kernel, and others radix passes."""

from typing import Any

from parigrad.core.dtypes import DType, int32, int64
from parigrad.core.shapes import Shape, ceil_div
from parigrad.core.sizes import maximum
from parigrad.graph.op import Node, define_lowered_op, results_of
from parigrad.graph.schema import BOOL, COUNT, DTYPE, POSITIVE, check_shape, check_type, misfit, tuple_of
from parigrad.library.cumulative.op import cumulative
from parigrad.library.lowered import as_view, reshaped, viewed, zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.sort.common import DIGIT_BITS, key_bits, key_dtype
from parigrad.library.sort.gpu import longest_network
from parigrad.library.sort.gpu_radix import tile_span
from parigrad.library.sort.op import ARGSORT, SEARCHSORTED
from parigrad.ops.elementwise import COPY

# On a processor: the longest row whose scratch stays in the cache, and the tiles of longer ones.
_LONGEST_CACHED_ROW = 1 << 16
_MIN_SPAN, _MAX_TILES = 1 << 14, 128


def _position_dtype(x: Node) -> DType:
    return int32 if x.shape[1] < 2**31 else int64


def _counts_type(x: Node, bits: int, span: int, **_: Any) -> tuple[Shape, DType]:
    if x.ndim != 2:
        raise misfit("count_digits", [x], "[rows, length]")
    return (x.shape[0], 1 << bits, ceil_div(x.shape[1], span)), _position_dtype(x)


def _distributed_types(
    x: Node, starts: Node, cargo: Node | None = None, *, dtypes: tuple[DType, ...], **digit: Any
) -> list[tuple[Shape, DType]]:
    check_type("distribute", "starts", starts, *_counts_type(x, **digit))
    if cargo is not None:
        check_shape("distribute", "cargo", cargo, x.shape)
    return [(x.shape, dtype) for dtype in dtypes]


_DIGIT = {"shift": COUNT, "bits": POSITIVE, "span": POSITIVE, "descending": BOOL}
# A digit is `bits` bits of a key from `shift` up, and a tile `span` elements of a row. Gives [rows, digits, tiles].
COUNT_DIGITS = define_lowered_op("count_digits", "opaque", _counts_type, operands="x", attrs=_DIGIT)
# Stably orders rows by a digit, given where each tile's elements with each digit start. The results have `dtypes`: the
# cargo, or without that operand each element's column, and then, if it is asked for, the keys.
DISTRIBUTE = define_lowered_op(
    "distribute", "opaque", _distributed_types, operands="x starts cargo?", attrs=_DIGIT | {"dtypes": tuple_of(DTYPE)}
)


def radix_sorted(
    lowering: Lowering, x: Node, bits: int, *cargo: Node, results: tuple[DType, ...], descending: bool = False
) -> tuple[Node, ...]:
    """As `DISTRIBUTE`, but by the lowest `bits` bits of the keys."""
    (rows, length), gpu = x.shape, lowering.target.gpu
    between = (cargo[0].dtype if cargo else _position_dtype(x), key_dtype(x.dtype))
    moved_bytes = sum(dtype.itemsize for dtype in between)
    span = tile_span(rows, length, moved_bytes, gpu) if gpu else maximum(_MIN_SPAN, ceil_div(length, _MAX_TILES))
    width = ceil_div(bits, ceil_div(bits, DIGIT_BITS))
    moved = (*cargo, x)
    for shift in range(0, bits, width):
        *carried, keys = moved
        digit = {"shift": shift, "bits": min(width, bits - shift), "span": span, "descending": descending and not shift}
        counts = lowering.call(COUNT_DIGITS(keys, **digit), [keys])
        starts = lowering.inline(
            [reshaped(counts, (rows, counts.size // rows))], lambda flat: cumulative(flat, "sum", 1, exclusive=True)
        )
        assert isinstance(starts, Node)
        operands = [keys, reshaped(starts, counts.shape), *carried]
        dtypes = between if shift + width < bits else results
        moved = results_of(lowering.call(DISTRIBUTE(*operands, dtypes=dtypes, **digit), operands))
    return moved


def _moved_axis(x: Node, source: int, target: int) -> Node:
    (base, layout), axes = as_view(x), [axis for axis in range(x.ndim) if axis != source]
    return viewed(base, layout.permuted((*axes[:target], source, *axes[target:])))


def _as_rows(x: Node) -> Node:
    return reshaped(x, (x.size // x.shape[-1], x.shape[-1]))


@lowering_rule(ARGSORT)
def _argsort(lowering: Lowering, node: Node, x: Node) -> Node:
    axis, descending, gpu = node.attrs["axis"], node.attrs.get("descending", False), lowering.target.gpu
    if x.shape[axis] == 1:
        return zeros(node.shape, node)
    x = _moved_axis(x, axis, x.ndim - 1)
    rows = _as_rows(x)
    if x.shape[-1] <= (longest_network(x.dtype, gpu) if gpu else _LONGEST_CACHED_ROW):
        order = lowering.call(ARGSORT(rows, axis=1, descending=descending), [rows])
    else:
        if abs(as_view(rows)[1].strides[1]) > 1:  # The first pass reads them twice.
            rows = COPY(rows)
        (order,) = radix_sorted(lowering, rows, key_bits(x.dtype), results=(int64,), descending=descending)
    return _moved_axis(reshaped(order, x.shape), x.ndim - 1, axis)


@lowering_rule(SEARCHSORTED)
def _searchsorted(lowering: Lowering, node: Node, table: Node, sought: Node) -> Node:
    if table.size == 0:
        return zeros(node.shape, node)
    operands = [_as_rows(table), _as_rows(sought)]
    return reshaped(lowering.call(SEARCHSORTED(*operands, **node.attrs), operands), node.shape)
