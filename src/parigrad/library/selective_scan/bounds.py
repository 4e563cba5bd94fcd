"""References for the selective scan's kernels, with measured error bounds."""

import numpy as np

from parigrad.bounds.bounded import ErrorModel
from parigrad.bounds.recurrences import Exp, with_measured_bounds
from parigrad.bounds.references import reference_of
from parigrad.ir.specs import Call
from parigrad.library.selective_scan.gpu import HELD


class _StateBlocks:
    """How the selective scan's programs divide states [B,C,N] among them."""

    def __init__(self, call: Call, model: ErrorModel) -> None:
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
@with_measured_bounds
def _steps(call: Call, model: ErrorModel, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
    (x, delta, a, b, c, state), blocks, made = operands, _StateBlocks(call, model), []
    for t in range(x.shape[1]):
        if call.attr("marks") and t % blocks.chunk == 0:
            made.append(state)
        state = exp(delta[:, t, :, None] * a) * state + (delta[:, t] * x[:, t])[..., None] * b[:, t, None]
        if not call.attr("marks"):
            made.append(blocks.over_states(state * c[:, t, None]))
    return [blocks.as_marks(np.stack(made)) if call.attr("marks") else np.stack(made, 1), state]


@reference_of("selective_steps_back", part_of="selective_scan")
@with_measured_bounds
def _steps_back(call: Call, model: ErrorModel, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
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
