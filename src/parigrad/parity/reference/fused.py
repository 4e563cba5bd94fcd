"""Evaluates the terms of a fused kernel. A term that is the same throughout holds one element."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, joined, loaded
from parigrad.bounds.elementwise import apply
from parigrad.bounds.sums import reduced
from parigrad.core.dtypes import DType, unsigned_like
from parigrad.core.shapes import ceil_div
from parigrad.graph.op import scalar_bits
from parigrad.ir.gpu.thread_counts import UNROLLED_TRIPS
from parigrad.ir.layout import Layout
from parigrad.ir.specs import REDUCTIONS, AnySpace, Fused, RaggedSpace, Term
from parigrad.ops.reductions import identity

LEAVES = ("load", "element", "constant", "size", "iota", "product")
MOVES = ("view", "take", "concat", "concat_in_step", "store_row")
_MIN_LANES, _SHORT_ROW = 8, 32  # A processor shares a longer row among at least so many running sums.


def strided(flat: np.ndarray, layout: Layout) -> np.ndarray:
    strides = [stride * flat.strides[0] for stride in layout.strides]
    bits = flat[layout.offset :].view(unsigned_like(flat.dtype))  # NumPy's interface cannot name every float8.
    return np.lib.stride_tricks.as_strided(bits, layout.shape, strides, writeable=False).view(flat.dtype)


def whole(flat: np.ndarray, size: int) -> np.ndarray:
    return flat if flat.size == size else np.broadcast_to(flat, (size,))


def picks_of(spec: Fused, term: Term, index: np.ndarray) -> np.ndarray:
    return whole(index, spec.terms[term.args[1]].size).clip(0, term.attr[0] - 1)


def joined_in_step(parts: Sequence[np.ndarray], span: int) -> np.ndarray:
    return np.concatenate([part.reshape(-1, span) for part in parts], 1).reshape(-1)


def mover(spec: Fused, term: Term, index: np.ndarray) -> Callable[[list[np.ndarray]], np.ndarray]:
    """What a view, a take or a concat does to arrays like its operands. Only a take reads `index`."""
    sizes = [spec.terms[arg].size for arg in term.args]

    def view(parts: list[np.ndarray]) -> np.ndarray:
        return parts[0] if parts[0].size == 1 else strided(parts[0], term.attr).reshape(-1)

    def take(parts: list[np.ndarray]) -> np.ndarray:
        return whole(parts[0], sizes[0]).reshape(-1, *term.attr).take(picks_of(spec, term, index), 1).reshape(-1)

    def concat(parts: list[np.ndarray]) -> np.ndarray:
        extents, inner = term.attr
        outer = term.size // (sum(extents) * inner)
        rows = [whole(part, size).reshape(outer, -1) for part, size in zip(parts, sizes, strict=True) if size]
        return np.concatenate(rows, 1).reshape(-1)

    def in_step(parts: list[np.ndarray]) -> np.ndarray:
        return joined_in_step([whole(x, term.walked_size) for x in parts[: len(term.parts)]], term.attr[0])

    return in_step if term.parts else {"view": view, "take": take, "concat": concat}[term.op]


def in_space(x: np.ndarray, space: AnySpace) -> np.ndarray:
    """As [outer, length, inner], with zeros past the end of a short chunk."""
    if isinstance(space, RaggedSpace):
        x = np.pad(x.reshape(-1, space.extent, space.inner), ((0, 0), (0, -space.extent % space.length), (0, 0)))
    return x.reshape(space[:3])


def with_identity(x: Bounded, space: AnySpace | None, how: str, dtype: DType) -> Bounded:
    """In place of the zeros that `in_space` adds."""
    if not isinstance(space, RaggedSpace):
        return x
    is_own = in_space(np.ones(space.size, bool), space)
    return x._replace(value=np.where(is_own, x.value, x.value.dtype.type(identity(how, dtype))))


def grouped(spec: Fused, term: Term, flat: np.ndarray) -> np.ndarray:
    """A reduction's operand, with what it combines along the middle axis."""
    assert spec.space is not None
    flat = whole(flat, spec.terms[term.args[0]].size)
    if term.op != "partial_column_sum":
        return in_space(flat, spec.space)
    rows, length, _ = spec.space[:3]
    return np.pad(flat, (0, -rows % term.attr * length)).reshape(-1, term.attr, length)


def leaf(term: Term, inputs: Sequence[np.ndarray], model: ErrorModel) -> Bounded:
    if term.op == "constant":
        return loaded(np.frombuffer(term.attr, term.dtype), model)
    if term.op == "size":
        return loaded(np.frombuffer(scalar_bits(term.attr, term.dtype), term.dtype), model)
    if term.op == "iota":
        return loaded(np.arange(term.size).astype(term.dtype), model)
    return loaded(inputs[term.attr], model)


def _depth_in_row(spec: Fused, length: int, model: ErrorModel) -> int:
    """The most additions that a term meets. A GPU's threads add a few each, and then join their totals in a tree."""
    if model.gpu is None or spec.is_ordered:
        return min(length, ceil_div(length, _MIN_LANES) + _SHORT_ROW)
    return min(length, max(UNROLLED_TRIPS, ceil_div(length, model.gpu.max_threads)) + length.bit_length())


def computed(spec: Fused, term: Term, operands: list[Bounded], model: ErrorModel) -> Bounded:
    if term.op in MOVES:
        index = operands[-1]
        result = joined(operands[:-1] if term.op in ("take", "store_row") else operands, mover(spec, term, index.value))
        if term.op != "take" or index.radius is None:
            return result
        doubt = np.where(whole(index.radius, spec.terms[term.args[1]].size) > 0, np.inf, 0)[:, None]
        shape = (term.size // (doubt.size * term.attr[1]), doubt.size, term.attr[1])
        return result.loosened(np.broadcast_to(doubt, shape).reshape(-1))
    if term.op in REDUCTIONS or term.op == "partial_column_sum":
        x = with_identity(operands[0].moved(lambda flat: grouped(spec, term, flat)), spec.space, term.op, term.dtype)
        _, length, inner = x.value.shape
        depth = _depth_in_row(spec, length, model) if inner == 1 and term.op != "partial_column_sum" else length
        return reduced(term.op.removeprefix("partial_column_"), x, 1, term.dtype, model, depth).moved(np.ravel)
    return apply(term.op, operands, term.dtype, model, spec.terms[term.args[-1]].dtype, term.attr)


def walk(spec: Fused, value_of: Callable[[int, Term, list[Bounded]], Bounded]) -> Iterator[Bounded]:
    """Gives `value_of(number, term, operands)` for each term in turn. It holds only those that later terms read."""
    last_use = {arg: number for number, term in enumerate(spec.terms) for arg in term.args}
    known: dict[int, Bounded] = {}
    for number, term in enumerate(spec.terms):
        known[number] = value_of(number, term, [known[arg] for arg in term.args])
        yield known[number]
        for arg in {number, *term.args}:
            if last_use.get(arg, number) == number:
                del known[arg]


def term_values(
    spec: Fused, inputs: Sequence[np.ndarray], model: ErrorModel, product: Bounded | None = None
) -> Iterator[Bounded]:
    def value_of(_: int, term: Term, operands: list[Bounded]) -> Bounded:
        if term.op == "product":
            assert product is not None
            return product
        return leaf(term, inputs, model) if term.op in LEAVES else computed(spec, term, operands, model)

    return walk(spec, value_of)


def fused_outputs(
    spec: Fused, inputs: Sequence[np.ndarray], model: ErrorModel, product: Bounded | None = None
) -> list[Bounded]:
    values = {n: x for n, x in enumerate(term_values(spec, inputs, model, product)) if n in spec.outputs}
    return [spread(values[number], spec.terms[number].size) for number in spec.outputs]


def spread(x: Bounded, size: int) -> Bounded:
    return x.moved(lambda flat: whole(flat, size))
