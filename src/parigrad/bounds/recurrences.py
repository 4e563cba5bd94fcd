"""Error bounds for kernels that step through time.

A worst-case bound on a recurrence doubles at each step. So these are measured: the same steps run twice more in the
kernel's precision, on inputs that are slightly disturbed, and a kernel may stray several times as far as they do.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel, rounded, undecided_unless_finite, underflow, unit
from parigrad.bounds.references import Evaluate
from parigrad.core.dtypes import widened
from parigrad.ir.specs import Call

_JITTER_UNITS, _SKEW_UNITS, _MARGIN = 8, 2, 8
_MIN_DECAY = 1e-37  # A template's exponential may give zero below it.

Exp = Callable[[np.ndarray], np.ndarray]
Steps = Callable[..., Sequence[np.ndarray]]


def with_measured_bounds(steps: Steps) -> Evaluate:
    """`steps(call, model, exp, *arrays)` works in the arrays' dtype."""

    def reference(call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
        values = steps(call, model, np.exp, *(x.value for x in operands))
        dtypes = [result.dtype for result in call.results]
        if not model.has_bounds:
            return [rounded(Bounded(x), dtype, model) for x, dtype in zip(values, dtypes, strict=True)]
        wide, generator = widened(call.operands[0].dtype), np.random.default_rng(0)
        strays = [np.zeros(x.shape) for x in values]

        def disturbed(x: Bounded) -> np.ndarray:
            noise = (generator.random(x.value.shape, np.float32) - 0.5) * (2 * _JITTER_UNITS * unit(wide))
            return (x.value + x.value * noise).astype(wide)

        def skewed_exp(skew: float, x: np.ndarray) -> np.ndarray:
            """An exponential that errs alike at every step adds up over all the steps that the state remembers."""
            return np.exp(x) * wide.type(1 + skew * unit(wide))

        for skew in (_SKEW_UNITS, -_SKEW_UNITS):
            trial = steps(call, model, functools.partial(skewed_exp, skew), *map(disturbed, operands))
            strays = [np.maximum(most, np.abs(x - value)) for most, x, value in zip(strays, trial, values, strict=True)]
        floor = _MIN_DECAY * max(np.abs(x.value[np.isfinite(x.value)]).max(initial=1) for x in operands) ** 2
        results = []
        for value, stray, dtype in zip(values, strays, dtypes, strict=True):
            usual = stray[(stray > 0) & (stray < np.inf)]
            radius = _MARGIN * np.maximum(stray.max(-1, keepdims=True), usual.mean() if usual.size else 0)
            bounded = undecided_unless_finite(Bounded(value, radius + floor + 64 * underflow(wide, model)), model)
            results.append(rounded(bounded, dtype, model))
        return results

    return reference
