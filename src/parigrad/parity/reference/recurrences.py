"""References for the kernels of RWKV-7 and of the selective scan.

A worst-case bound on a recurrence doubles at each step. So these are measured: the same steps run twice more in the
kernel's precision, on inputs that are slightly disturbed, and a kernel may stray several times as far as they do.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from parigrad.bounds.bounded import Bounded, Model, rounded, undecided_unless_finite, underflow, unit
from parigrad.core.dtypes import widened
from parigrad.core.shapes import ceil_div
from parigrad.ir.specs import Call
from parigrad.library.selective_scan.gpu import HELD
from parigrad.parity.reference.calls import Reference, reference_of

_JITTER_UNITS, _SKEW_UNITS, _MARGIN = 8, 2, 8
_MIN_DECAY = 1e-37  # A template's exponential may give zero below it.

Exp = Callable[[np.ndarray], np.ndarray]
Steps = Callable[..., Sequence[np.ndarray]]


def _rehearsed(steps: Steps) -> Reference:
    """`steps(call, model, exp, *arrays)` works in the arrays' dtype."""

    def reference(call: Call, model: Model, *operands: Bounded) -> list[Bounded]:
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


def _by_time(x: np.ndarray, before: int, length: int) -> np.ndarray:
    """[B,T,H,D] as [length, B, H, D], with zeros around it."""
    return np.pad(x.swapaxes(0, 1), [(before, length - before - x.shape[1]), (0, 0), (0, 0), (0, 0)])


@reference_of("wkv_sweep", part_of="wkv7")
@_rehearsed
def _sweep(call: Call, model: Model, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
    """As library/wkv/common.py describes. Place t + 1 of each sequence here holds time t."""
    w, v, state, b, k, a, *r = operands
    length, chunk, reverse = w.shape[1], call.attr("chunk"), call.attr("reverse")
    steps = ceil_div(length, chunk) * chunk
    decay = np.ones_like(_by_time(w, 1, steps + 2))
    decay[1 : length + 1] = exp(w).swapaxes(0, 1)
    v, b, k, a, *r = (_by_time(x, 1, steps + 2) for x in (v, b, k, a, *r))
    recalls, ys, kept, recalled = np.zeros_like(v), np.zeros_like(v), [], np.zeros_like(v[0])
    for step in range(-1, steps):
        if step >= 0 and step % chunk == 0 and call.attr("keeps"):
            kept.append(state)
        now = steps - 1 - step if reverse else step + 1
        of_decay, of_a = (now + 1, now) if reverse else (now, now + 1)
        state = state * decay[of_decay, :, :, None]
        state += np.stack([recalled, v[now]], -1) @ np.stack([b[of_decay], k[now]], -2)
        recalls[of_a] = recalled = (state @ a[of_a, ..., None])[..., 0]
        if r:
            ys[now] = (state @ r[0][now, ..., None])[..., 0]
    recalls, ys = (x[1 : length + 1].swapaxes(0, 1) for x in (recalls, ys))
    return [state, *([np.stack(kept[:: -1 if reverse else 1], 2), recalls] if kept else []), *[ys] * len(r)]


def _chunk_gradients(decay: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Sequences are [step, chunk, H, D] and states [chunk, H, D, D]. Gives the five gradients, stacked."""
    b, k, a, r, recalled, v, for_recalled, for_y, state, grad = operands
    states, grads = [state], np.zeros((5, *b.shape), b.dtype)
    for step in range(len(b)):
        added = np.stack([recalled[step], v[step]], -1) @ np.stack([b[step], k[step]], -2)
        states.append(states[-1] * decay[step, :, :, None] + added)
    for step in reversed(range(len(b))):
        if step < len(b) - 1:
            added = np.stack([for_recalled[step + 1], for_y[step]], -1) @ np.stack([a[step + 1], r[step]], -2)
            grad = grad * decay[step + 1, :, :, None] + added
        grads[0, step] = np.einsum("...ij,...ij->...j", grad, states[step]) * decay[step]
        pairs = (recalled, grad), (v, grad), (for_recalled, states[step]), (for_y, states[step + 1])
        for number, (row, matrix) in enumerate(pairs, 1):
            grads[number, step] = (row[step, :, :, None] @ matrix)[:, :, 0]
    return grads


@reference_of("wkv_columns", part_of="wkv7")
@_rehearsed
def _columns(call: Call, model: Model, exp: Exp, w: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
    (batch, length, heads, width), chunk = w.shape, call.attr("chunk")

    def in_chunks(x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, -length % chunk), (0, 0), (0, 0)]).reshape(-1, chunk, heads, width).swapaxes(0, 1)

    examples = []
    for n in range(batch):
        sequences, kept = [in_chunks(x[n]) for x in operands[:8]], [x[n].swapaxes(0, 1) for x in operands[8:]]
        grads = _chunk_gradients(exp(in_chunks(w[n])), *sequences, *kept)
        examples.append(grads.swapaxes(1, 2).reshape(5, -1, heads, width)[:, :length])
    return list(np.stack(examples, 1))


class _StateBlocks:
    """How the selective scan's programs divide states [B,C,N] among them."""

    def __init__(self, call: Call, model: Model) -> None:
        batch, channels, states = self.shape = call.operands[2].shape
        self.channels, self.states, self.chunk = call.attr("channels"), call.attr("states"), call.attr("chunk")
        held = 1 if model.gpu is None else HELD
        of_states = states // self.states, self.states // held, held
        self._split = (-1, batch, channels // self.channels, self.channels, *of_states)
        self._order = (1, 4, 2, 0, 5, 3, 6)

    def as_marks(self, states: np.ndarray) -> np.ndarray:
        marks = states.reshape(self._split).transpose(self._order)
        return marks.reshape(-1, len(states), self.channels * self.states)

    def from_marks(self, marks: np.ndarray) -> np.ndarray:
        split = marks.reshape([self._split[axis] for axis in self._order])
        return split.transpose(np.argsort(self._order)).reshape(-1, *self.shape)

    def over_states(self, terms: np.ndarray) -> np.ndarray:
        """Each block's share of the sum, stacked along the batch."""
        batch, channels, _ = self.shape
        return np.moveaxis(terms.reshape(batch, channels, -1, self.states).sum(-1), 2, 0).reshape(-1, channels)

    def over_channels(self, terms: np.ndarray) -> np.ndarray:
        return terms.reshape(len(terms), -1, self.channels, terms.shape[2]).sum(2).swapaxes(0, 1)


@reference_of("selective_steps", part_of="selective_scan")
@_rehearsed
def _steps(call: Call, model: Model, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
    (x, delta, a, b, c, state), blocks, made = operands, _StateBlocks(call, model), []
    for t in range(x.shape[1]):
        if call.attr("marks") and t % blocks.chunk == 0:
            made.append(state)
        state = exp(delta[:, t, :, None] * a) * state + (delta[:, t] * x[:, t])[..., None] * b[:, t, None]
        if not call.attr("marks"):
            made.append(blocks.over_states(state * c[:, t, None]))
    return [blocks.as_marks(np.stack(made)) if call.attr("marks") else np.stack(made, 1), state]


@reference_of("selective_steps_back", part_of="selective_scan")
@_rehearsed
def _steps_back(call: Call, model: Model, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
    (x, delta, a, b, c, marks, of_y, carried), blocks = operands, _StateBlocks(call, model)
    of_a, of_x, of_delta, of_mixing = np.zeros_like(a), [], [], []
    for number, mark in reversed(list(enumerate(blocks.from_marks(marks)))):
        times = range(number * blocks.chunk, min((number + 1) * blocks.chunk, x.shape[1]))
        states, decays = [mark], [exp(delta[:, t, :, None] * a) for t in times]
        for t, decay in zip(times, decays, strict=True):
            states.append(decay * states[-1] + (delta[:, t] * x[:, t])[..., None] * b[:, t, None])
        for t in reversed(times):
            now, step, after = x[:, t, :, None], delta[:, t, :, None], states.pop()
            of_after = carried + of_y[:, t, :, None] * c[:, t, None]
            carried = of_after * decays.pop()
            of_exponent, of_input = carried * states[-1], of_after * b[:, t, None]
            of_a += of_exponent * step
            of_x.append(blocks.over_states(of_input * step))
            of_delta.append(blocks.over_states(of_input * now + of_exponent * a))
            sides = of_after * (step * now), after * of_y[:, t, :, None]
            of_mixing.append(np.stack([blocks.over_channels(side) for side in sides], 2))
    return [np.stack(of_x[::-1], 1), np.stack(of_delta[::-1], 1), of_a, np.stack(of_mixing[::-1], 2), carried]
