"""Sorting and searching. The order is total: -0.0 equals 0.0, and NaNs equal each other and come last."""

import math

import numpy as np

from parigrad.core.dtypes import ORDERED, DType, float64, int8, int64, is_float
from parigrad.core.shapes import Shape, replaced
from parigrad.core.sizes import is_sized, maximum
from parigrad.graph.op import Node, Op, along_next_axis, define_op
from parigrad.graph.plain_forms import differs_for_sizes
from parigrad.graph.samples import Draw, edge_pairs, edge_values, sample, values
from parigrad.graph.schema import AXIS, BOOL, FLAG, check_axis, check_dtype, check_same_dtype, misfit
from parigrad.ops.complex_forms import without_order
from parigrad.ops.indexing import take_along_axis
from parigrad.ops.reductions import position_along_axis
from parigrad.ops.sources import iota
from parigrad.ops.views import concat

_MIN_CHUNK = 4  # With shorter chunks, two sorts of their leaders and members cost as much as one of the row.
_SHORT_ROW = 128  # One kernel sorts such rows sooner than several can thin them out.


def _comparable(x: np.ndarray) -> np.ndarray:
    return x.astype(float64) if is_float(x.dtype) else x  # NumPy misplaces the NaNs of dtypes that are not its own.


def _argsort_type(x: Node, axis: int, descending: bool = False) -> tuple[Shape, DType]:
    check_dtype("argsort", x.dtype, ORDERED)
    check_axis("argsort", x, axis)
    return x.shape, int64


def _argsort_reference(x: np.ndarray, axis: int, descending: bool = False) -> np.ndarray:
    if descending:
        x = -_comparable(x) if is_float(x.dtype) else ~x
    return np.argsort(_comparable(x), axis, kind="stable")


# Stable, with NaN last, in either direction.
ARGSORT = define_op(
    "argsort",
    "opaque",
    _argsort_type,
    operands="x",
    attrs={"axis": AXIS, "descending": FLAG},
    value_range=position_along_axis,
    reference=_argsort_reference,
    batch=along_next_axis("argsort"),
    complex_form=without_order,
    dtypes=ORDERED,
    samples=[
        sample(values(3, 37), axis=1),
        sample(values(300, 2), axis=0, descending=True),
        sample(edge_pairs(0), axis=1),
        sample(edge_pairs(0), axis=1, descending=True),
        sample(values(2, 4100, dtype=int8), axis=1),
    ],
)


def _searchsorted_type(table: Node, sought: Node, right: bool) -> tuple[Shape, DType]:
    check_dtype("searchsorted", table.dtype, ORDERED)
    check_same_dtype("searchsorted", table, sought)
    if not (table.ndim and sought.ndim and table.shape[:-1] == sought.shape[:-1]):
        raise misfit("searchsorted", (table, sought), "[..., N] and [..., M], with the same leading axes")
    return sought.shape, int64


def _searchsorted_reference(table: np.ndarray, sought: np.ndarray, right: bool) -> np.ndarray:
    places = np.empty(sought.shape, int64)
    for row in np.ndindex(sought.shape[:-1]):
        places[row] = np.searchsorted(_comparable(table[row]), _comparable(sought[row]), "right" if right else "left")
    return places


def _ascending(draw: Draw) -> Draw:
    def sorted_draw(generator: np.random.Generator, dtype: DType) -> np.ndarray:
        drawn = draw(generator, dtype)
        return np.take_along_axis(drawn, _argsort_reference(drawn, -1), -1)

    return sorted_draw


# For each of `sought` [..., m], how many of its row of `table` [..., n] are less, or with `right`, not greater.
SEARCHSORTED: Op = define_op(
    "searchsorted",
    "opaque",
    _searchsorted_type,
    operands="table sought",
    attrs={"right": BOOL},
    value_range=lambda node, table, sought: (0, node.inputs[0].shape[-1]),
    reference=_searchsorted_reference,
    batch=lambda table, sought, right: SEARCHSORTED(table, sought, right=right),
    complex_form=without_order,
    dtypes=ORDERED,
    samples=[
        sample(_ascending(values(2, 37)), values(2, 300), right=False),
        sample(_ascending(edge_values), edge_values, right=False),
        sample(_ascending(edge_values), edge_values, right=True),
        sample(values(0), values(3), right=True),
    ],
)


def _chunk(length: int, k: int) -> int:
    """Near the square root of `length / k`, or 1 if the row should be sorted whole."""
    if not is_sized(length, k):
        return 1 << math.isqrt(length // k).bit_length() >> 1 if length > _SHORT_ROW else 1
    chunk = 1  # Each choice takes a trace of its own, so there are fewer.
    while length > 4 * _SHORT_ROW and length >= k * (4 * chunk) ** 2:
        chunk *= 4
    return chunk


def _top_by_sorting(x: Node, k: int) -> Node:
    length = x.shape[-1]
    backwards = x.slice(-1, length - 1, length, -1) if length else x
    return (length - 1) - ARGSORT(backwards, axis=x.ndim - 1).slice(-1, maximum(length - 1, 0), k, -1)


@differs_for_sizes
def top_positions(x: Node, k: int) -> Node:
    """Where the `k` largest of each row are: NaN first, as for `max`, and ties by lower index."""
    *rows, length = x.shape
    if k == 0 or (chunk := _chunk(length, k)) < _MIN_CHUNK:
        return _top_by_sorting(x, k)
    # Only the k chunks with the largest maxima, and the remainder of the row, can hold any of them. A remainder of
    # a run-time size has two elements or more, since 0 and 1 would take guards.
    whole = (length - 2 * is_sized(length)) // chunk * chunk
    leaders = x.slice(-1, 0, whole).reshape((*rows, whole // chunk, chunk)).max(-1)
    chosen = top_positions(leaders, k)
    chosen = take_along_axis(chosen, ARGSORT(chosen, axis=len(rows)), len(rows))
    members = (chosen.reshape((*rows, k, 1)) * chunk + iota(chunk, x.device)).reshape((*rows, k * chunk))
    remainder = (iota(length - whole, x.device) + whole).broadcast_to(replaced(x.shape, len(rows), length - whole))
    candidates = concat([members, remainder], len(rows))
    top = _top_by_sorting if is_sized(length) else top_positions
    return take_along_axis(candidates, top(take_along_axis(x, candidates, len(rows)), k), len(rows))
