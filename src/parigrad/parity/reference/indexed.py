"""References for kernels that go by index: scans, scatters, sorts, pooling and the rows of a loop."""

from typing import Any

import numpy as np

from parigrad.bounds.bounded import Bounded, Model, joined
from parigrad.bounds.sums import added_up, combined
from parigrad.core.dtypes import bool_, is_float, unsigned_like
from parigrad.core.shapes import ceil_div
from parigrad.ir.specs import Call
from parigrad.library.sort.common import key_bits, key_dtype
from parigrad.ops.reductions import identity
from parigrad.parity.reference.calls import by_registry, reference_of


@reference_of("running")
def _running(call: Call, model: Model, x: Bounded, *carries: Bounded) -> list[Bounded]:
    (outer, length, inner), chunk, how, dtype = (
        x.value.shape,
        call.attr("chunk"),
        call.attr("how"),
        call.results[0].dtype,
    )
    step, chunks, held = -1 if call.attr("reverse") else 1, ceil_div(length, chunk), float if is_float(dtype) else dtype

    def chunked(parts: list[np.ndarray]) -> np.ndarray:
        """[outer, chunks, 1 + chunk, inner], in the order of the scan, with each chunk's carry first."""
        values, *carried = (part[:, ::step] for part in parts[1:])
        body = np.pad(values, [(0, 0), (0, -length % chunk), (0, 0)]).reshape(outer, chunks, chunk, inner)
        return np.concatenate([np.concatenate([parts[0], *carried], 1)[:, :, None], body], 2)

    def fold(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        return ufunc.accumulate(values, 2, dtype=values.dtype)

    start = Bounded(np.full((outer, 1, inner), identity(how, dtype), held))
    terms = joined([Bounded(part.value.astype(held), part.radius) for part in (start, x, *carries)], chunked)
    running = combined(how, terms, fold, np.arange(chunk + 1.0)[:, None], dtype, model)
    kept = np.s_[:, :, :-1] if call.attr("exclusive") else np.s_[:, :, 1:]
    return [running.moved(lambda values: values[kept].reshape(outer, -1, inner)[:, :length][:, ::step])]


def _scattered(call: Call, model: Model, base: Bounded, index: np.ndarray, updates: Bounded, adds: bool) -> Bounded:
    extent = base.value.shape[1]

    def scatter(both: np.ndarray) -> np.ndarray:
        result = both[:, : extent + 1].copy()  # The spare row takes the updates that are skipped.
        if adds:
            order = np.argsort(index, kind="stable")
            places, starts = np.unique(index[order], return_index=True)
            result[:, places] += np.add.reduceat(both[:, extent + order], starts, 1, dtype=both.dtype)
        else:
            places, from_end = np.unique(index[::-1], return_index=True)
            result[:, places] = both[:, -1 - from_end]
        return result[:, :extent]

    both = joined([base, updates], lambda parts: np.concatenate(parts, 1))
    return added_up(scatter, both, call.results[0].dtype, model) if adds else both.moved(scatter)


@reference_of("scatter", "scatter_add")
def _scatter(call: Call, model: Model, base: Bounded, index: Bounded, updates: Bounded) -> list[Bounded]:
    return [_scattered(call, model, base, index.value, updates, call.op == "scatter_add")]


@reference_of("scatter_runs", part_of="scatter")
def _scatter_runs(call: Call, model: Model, base: Bounded, keys: Bounded, *rest: Bounded) -> list[Bounded]:
    """The other operands are bounds and partial sums that follow from these, and that earlier kernels answer for."""
    return [_scattered(call, model, base, keys.value.astype(np.int64), rest[1], call.attr("adds"))]


@reference_of("argsort", "searchsorted")
def _ordering(call: Call, model: Model, *operands: Bounded) -> list[Bounded]:
    return [Bounded(*by_registry(call.op, call, operands))]


def _keys_and_digits(call: Call, x: Bounded) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned keys that order as the values do, and the digit of each by which this pass goes."""
    dtype, descending = call.operands[0].dtype, call.attr("descending")
    wide, stored = key_dtype(dtype).type, x.value.astype(dtype)
    bits = (stored if dtype is bool_ else stored.view(unsigned_like(dtype))).astype(wide)
    sign, greatest = wide(1 << key_bits(dtype) - 1), wide((1 << key_bits(dtype)) - 1)
    if is_float(dtype):
        size = bits & (sign - wide(1))
        keys = np.where(np.isnan(x.value), greatest, np.where((bits >= sign) != descending, sign - size, sign + size))
    else:
        keys = bits ^ (sign if dtype.kind == "i" else wide(0)) ^ (greatest if descending else wide(0))
    return keys, ((keys >> wide(call.attr("shift"))) & wide((1 << call.attr("bits")) - 1)).astype(np.int16)


@reference_of("count_digits", part_of="argsort")
def _count_digits(call: Call, model: Model, x: Bounded) -> list[Bounded]:
    (shape, dtype), (rows, length) = call.results[0], x.value.shape
    bins = (np.arange(rows)[:, None] * shape[1] + _keys_and_digits(call, x)[1]) * shape[2]
    bins += np.arange(length) // call.attr("span")
    return [Bounded(np.bincount(bins.ravel(), minlength=np.prod(shape)).astype(dtype))]


@reference_of("distribute", part_of="argsort")
def _distribute(call: Call, model: Model, x: Bounded, starts: Bounded, *cargo: Bounded) -> list[Bounded]:
    keys, digits = _keys_and_digits(call, x)
    order = np.argsort(digits, 1, kind="stable")

    def ordered(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, order, 1)

    moved = cargo[0].moved(ordered) if cargo else Bounded(order.astype(call.results[0].dtype))
    return [moved, Bounded(ordered(keys))][: len(call.results)]


@reference_of("bordered", part_of="pad")
def _bordered(call: Call, model: Model, x: Bounded) -> list[Bounded]:
    widths: Any = call.attr("widths")
    widths = ((0, 0),) * (x.value.ndim - len(widths)) + widths
    return [Bounded(np.pad(x.value, widths, constant_values=call.attr("fill")))]


@reference_of("pool_planes", part_of="max_pool")
def _pool(call: Call, model: Model, x: Bounded) -> list[Bounded]:
    return [*map(Bounded, by_registry("max_pool", call, [x]))]


@reference_of("fold_planes", part_of="fold")
@reference_of("unpool_planes", part_of="unpool")
def _add_back(call: Call, model: Model, x: Bounded, *winners: Bounded) -> list[Bounded]:
    def add(values: np.ndarray) -> np.ndarray:
        return by_registry(call.op.removesuffix("_planes"), call, [Bounded(values), *winners])[0]

    return [added_up(add, x, call.results[0].dtype, model)]


@reference_of("store_row", part_of="scan")
def _store_row(call: Call, model: Model, value: Bounded, row: Bounded) -> list[Bounded]:
    """Only the row that it writes."""
    return [value]
