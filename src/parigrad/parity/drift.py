"""Runs the whole plan in float64 beside the real one, and finds where the two part most."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from parigrad.bounds.bounded import ErrorModel, in_float64, unit
from parigrad.bounds.pieces import in_threads, pieces_of
from parigrad.core.dtypes import DType, bfloat16, float16, float32, float64, int8, is_float, uint8
from parigrad.ir.specs import Call, Fused
from parigrad.parity.comparison import comparable
from parigrad.parity.findings import Fault
from parigrad.parity.mirror import Mirror
from parigrad.parity.naming import Culprit, evidence_of, fault_at, is_op
from parigrad.parity.reference import expected, term_values_of
from parigrad.parity.stepping import PlacedArray, SteppedRun, Visit, fused_part, output_types

_AS_COARSE_AS = {"tf32": float16, "int8": bfloat16}
_VANISHING = 1e-6  # A float64 result so much smaller than the error is itself rounding noise about a true zero.


class Gap(NamedTuple):
    """Between values and their float64 counterparts, over the elements that are finite in both."""

    error: float  # The root mean square of the difference,
    size: float  # and of the float64 values.
    elements: int
    peak: float = 0  # The largest difference, as a share of the largest value, up to 1.
    overflows: bool = False

    @property
    def share(self) -> float:
        """At most 1, which means that no digit is left."""
        return 1 if self.overflows or self.error > self.size else self.error / self.size if self.error else 0


def _norms(values: np.ndarray) -> tuple[float, float]:
    """The largest magnitude, and the root mean square."""
    top = float(max(values.max(initial=0), -values.min(initial=0)))
    if not 0 < top < math.inf:
        return top, top
    scaled, factor = (values, 1.0) if 1e-100 < top < 1e100 else (values / top, top)
    return top, factor * math.sqrt(np.einsum("i,i", scaled, scaled) / values.size)


def _gap_of_piece(actual: np.ndarray, precise: np.ndarray, piece: slice) -> tuple[Gap, float]:
    """Its `peak` is not yet a share. The second result is the largest value."""
    actual, precise = (x[piece].astype(float64, copy=False) for x in (actual, precise))
    (peak, error), overflows = _norms(actual - precise), False
    if not math.isfinite(peak):
        overflows = bool((np.isfinite(precise) & ~np.isfinite(actual)).any())
        in_both = np.isfinite(actual - precise)
        (peak, error), precise = _norms(actual[in_both] - precise[in_both]), precise[in_both]
    top, size = _norms(precise)
    return Gap(error, size, precise.size, peak, overflows), top


def gap(actual: np.ndarray, precise: np.ndarray) -> Gap:
    """Both are flat."""
    actual, precise = np.broadcast_arrays(actual, precise)
    parts, tops = zip(*in_threads(partial(_gap_of_piece, actual, precise), pieces_of(actual.size)), strict=True)
    elements, peak = sum(x.elements for x in parts), max(x.peak for x in parts)
    error, size = (math.hypot(*(x[n] * math.sqrt(x.elements / elements) for x in parts if x.elements)) for n in (0, 1))
    return Gap(error, size, elements, peak / max(*tops, peak) if peak else 0, any(x.overflows for x in parts))


class Lineage(NamedTuple):
    """How far an array has drifted, and which of the steps behind it multiplied the error most."""

    share: float
    growth: float = 0
    step: int = -1
    part: int = 0


def _descended(parents: Sequence[Lineage], share: float, dtype: DType, step: int, part: int = 0) -> Lineage:
    parent = max(parents, default=Lineage(0))
    growth = share / max(parent.share, unit(dtype if is_float(dtype) else float32))
    inherited = parent.growth * min(growth, 1)  # An error that has since shrunk counts for less.
    return Lineage(share, growth, step, part) if growth > inherited else parent._replace(share=share, growth=inherited)


def _quantizes(fused: Fused) -> bool:
    """A value that rounds to the other of two 8-bit integers changes all that follows, as in a narrow float."""
    casts = (term for term in fused.terms if term.op == "cast" and term.dtype in (int8, uint8))
    return any(is_float(fused.terms[term.args[0]].dtype) for term in casts)


class Shadow:
    """`given` has the float64 run's inputs, where they are not the plan's own."""

    def __init__(self, run: SteppedRun, model: ErrorModel, given: Sequence[np.ndarray] | None = None) -> None:
        self._run, self._model, self._mirror = run, model._replace(mode="precise"), Mirror[Lineage]()
        self._visits = 0
        for place, values in zip(run.inputs(), given or (), strict=False):
            self._mirror.put(place, values, Lineage(gap(run.read(place), values).share))

    def _inputs(self, visit: Visit) -> list[np.ndarray]:
        return [self._mirror.get(place, x) for place, x in zip(visit.reads, visit.inputs, strict=True)]

    def follow(self, visit: Visit, actual: Sequence[np.ndarray]) -> float:
        """Gives the drift of the visit's outputs."""
        parents = [note for place in visit.reads for note in self._mirror.notes(place)]
        results, peak = expected(visit.step.spec, self._inputs(visit), self._model, visit.step.on_host), 0.0
        for part, (place, values, (precise, _)) in enumerate(zip(visit.writes, actual, results, strict=True)):
            found = gap(values, precise)
            self._mirror.put(place, precise, _descended(parents, found.share, place.dtype, self._visits, part))
            peak = max(peak, found.peak) if is_float(place.dtype) else peak
        self._visits += 1
        return peak

    def _gaps(self, places: Sequence[PlacedArray]) -> list[tuple[Gap, PlacedArray]]:
        pairs = ((self._run.read(place), place) for place in places if is_float(place.dtype))
        return [(gap(values, self._mirror.get(place, values)), place) for values, place in pairs]

    def _tolerance(self) -> float:
        """A result is far off once it has lost two thirds of the digits of the narrowest dtype on the way."""
        specs = {step.spec for step in self._run.kernels}
        dtypes = {x.dtype for spec in specs for x in output_types(spec)}
        dtypes |= {x.dtype for spec in specs if (fused := fused_part(spec)) for x in fused.terms}
        if any(_quantizes(fused) for spec in specs if (fused := fused_part(spec))):
            dtypes.add(_AS_COARSE_AS["int8"])
        for call in (spec for spec in specs if isinstance(spec, Call)):
            dtypes |= {x.dtype for x in call.operands}
            dtypes |= {like for option, like in _AS_COARSE_AS.items() if call.attr(option)}
        return max((float(ml_dtypes.finfo(x).eps) for x in dtypes if is_float(x)), default=1) ** (1 / 3)

    def first_far_off(self, start: Callable[[], SteppedRun]) -> tuple[Lineage, float] | None:
        """A result's lineage and relative error. `start` gives a fresh run of the plan.

        State counts as one array: Adam rightly turns the noise in a gradient that should be zero into a whole step.
        """
        tolerance, results, state = self._tolerance(), self._gaps(self._run.results()), self._gaps(self._run.state())
        if state:
            error, size = (math.hypot(*(x[field] * math.sqrt(x.elements) for x, _ in state)) for field in (0, 1))
            worst = max(state, key=lambda pair: pair[0].error * math.sqrt(pair[0].elements))
            results.append((Gap(error, size, 1), worst[1]))
        largest, nudged = max((x.size for x, _ in results), default=0), cache(lambda: self._nudged(start()))
        for found, place in results:
            size = found.size
            if size < _VANISHING * found.error:
                size = max(self._size_of_inputs(), largest)
            elif tolerance * size < found.error <= tolerance * largest and place in self._run.results():
                # A backward pass that runs alone gets rounded activations, so a true zero is noise in float64 too.
                values = self._run.read(place)
                if gap(nudged().get(place, values), self._mirror.get(place, values)).share > tolerance:
                    continue
            if found.error > tolerance * size and (lineage := max(self._mirror.notes(place), default=None)):
                return lineage, found.error / found.size if found.size else math.inf
        return None

    def _nudged(self, run: SteppedRun) -> Mirror[Lineage]:
        """The float64 run on inputs that are changed by no more than their own rounding."""
        generator, given = np.random.default_rng(0), []
        for place in run.inputs():
            values = run.read(place)
            if is_float(place.dtype):
                values = in_float64(values) * (1 + unit(place.dtype) * generator.uniform(-1, 1, place.size))
            given.append(values)
        shadow = Shadow(run, self._model, given)
        for visit in run.visits():
            shadow.follow(visit, comparable(visit.step.spec, visit.outputs))
        return shadow._mirror

    def _size_of_inputs(self) -> float:
        return max((found.size for found, _ in self._gaps(self._run.inputs())), default=0)

    def blame(self, lineage: Lineage, error: float) -> Fault:
        """Runs the plan, which must be fresh, up to the kernel that the lineage names."""
        visits = self._run.visits()
        for visit in itertools.islice(visits, lineage.step):
            self.follow(visit, comparable(visit.step.spec, visit.outputs))
        visit = next(visits)
        precise = self._inputs(visit)
        terms, overflows = self._worst_term(visit, precise, lineage.part)
        culprit = Culprit(terms, evidence_of(visit)._replace(precise=[in_float64(x) for x in precise]))
        off = f"A result is off by {error:.2g} of its size from a float64 run, although each kernel is right."
        if overflows:
            return fault_at("nonfinite", visit, culprit, f"{off} A value overflows here, and is later lost.")
        return fault_at("unstable", visit, culprit, f"{off} The error grows {lineage.growth:.2g} times here.")

    def _worst_term(self, visit: Visit, precise: list[np.ndarray], output: int) -> tuple[list[int], bool]:
        """Also tells whether that term overflows."""
        if (fused := fused_part(spec := visit.step.spec)) is None:
            wanted = expected(spec, precise, self._model, visit.step.on_host)[output].value
            return [], gap(comparable(spec, visit.outputs)[output], wanted).overflows
        operands = list(zip(visit.inputs, precise, strict=True))[: len(precise) - len(fused.input_dtypes)]
        before = [Lineage(gap(*pair).share) for pair in operands]
        narrow = term_values_of(spec, visit.inputs, self._model._replace(mode="rounded"))
        gaps = [gap(a.value, b.value) for a, b in zip(narrow, term_values_of(spec, precise, self._model), strict=True)]
        lineages: list[Lineage] = []
        for number, (term, found) in enumerate(zip(fused.terms, gaps, strict=True)):
            parents = before if term.op == "product" else [lineages[arg] for arg in term.args]
            lineage = _descended(parents, found.share, term.dtype, number)
            lineages.append(lineage if is_op(fused, number) else max(parents, default=Lineage(found.share)))
        last = fused.outputs[output]
        worst = lineages[last].step if lineages[last].step >= 0 else last
        return [worst], gaps[worst].overflows
