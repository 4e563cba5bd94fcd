"""`RNN`, `GRU` and `LSTM`, each as a `scan` of its cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from parigrad.arrays import elementwise as ew
from parigrad.arrays import manipulation
from parigrad.arrays.array import Array
from parigrad.arrays.creation import arange, zeros
from parigrad.core.errors import ShapeError
from parigrad.frontends.onnx.rules.table import Flag, rule
from parigrad.nn import functional as F
from parigrad.transforms.scan import scan

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = Sequence[Literal["Relu", "Sigmoid", "Tanh"]]
# From the number of the direction, the step's projected input, the hidden weights and bias, and the states.
Cell: TypeAlias = Callable[[int, Array, Array, Array, list[Array]], list[Array]]
_ACTIVATIONS = {"Relu": F.relu, "Sigmoid": ew.sigmoid, "Tanh": ew.tanh}


def _activation(name: str, clip: float | None, x: Array) -> Array:
    return _ACTIVATIONS[name](x if clip is None else ew.clip(x, -clip, clip))


def _recur(
    cell: Cell,
    operands: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    direction: Direction,
    hidden_size: int | None,
    layout: int,
) -> list[Array]:
    x, weights, recurrence, biases, lengths = operands
    if hidden_size not in (None, recurrence.shape[2]):
        raise ShapeError(f"hidden_size is {hidden_size}, but the recurrent weights have shape {recurrence.shape}.")
    x, gates = x.swapaxes(0, 1) if layout else x, weights.shape[1]
    blank = zeros((weights.shape[0], x.shape[1], recurrence.shape[2]), x.dtype)
    firsts = [blank if state is None else state.swapaxes(0, 1) if layout else state for state in initial]
    bias = zeros((weights.shape[0], 2 * gates), x.dtype) if biases is None else biases

    def step(side: int, states: list[Array], given: tuple[Array, Array]) -> tuple[list[Array], Array]:
        new = cell(side, given[0], recurrence[side], bias[side, gates:], states)
        if lengths is None:
            return new, new[0]
        goes_on = (given[1] < lengths)[:, None]
        return [ew.where(goes_on, a, b) for a, b in zip(new, states, strict=True)], ew.where(goes_on, new[0], 0)

    sides = []
    for side, reverse in enumerate({"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]):
        steps = F.linear(x, weights[side], bias[side, :gates]), arange(x.shape[0])
        lasts, hidden = scan(functools.partial(step, side), [first[side] for first in firsts], steps, reverse=reverse)
        sides.append([hidden, *lasts])
    hidden, *lasts = map(manipulation.stack, zip(*sides, strict=True))
    if layout:
        return [hidden.transpose((2, 1, 0, 3)), *(state.swapaxes(0, 1) for state in lasts)]
    return [hidden.swapaxes(0, 1), *lasts]


@rule("RNN", outputs=2)
def rnn(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: Activations = ("Tanh", "Tanh"),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> Any:
    def cell(side: int, projected: Array, weight: Array, offset: Array, states: list[Array]) -> list[Array]:
        return [_activation(activations[side], clip, projected + F.linear(states[0], weight, offset))]

    return _recur(cell, (x, weights, recurrence, bias, lengths), [hidden], direction, hidden_size, layout)


@rule("GRU", outputs=2)
def gru(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: Activations = ("Sigmoid", "Tanh", "Sigmoid", "Tanh"),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> Any:
    def cell(side: int, projected: Array, weight: Array, offset: Array, states: list[Array]) -> list[Array]:
        (state,), (gate, candidate), cut = states, activations[2 * side : 2 * side + 2], 2 * weight.shape[1]
        gates = _activation(gate, clip, projected[:, :cut] + F.linear(state, weight[:cut], offset[:cut]))
        update, reset = manipulation.split(gates, 2, axis=1)
        if linear_before_reset:
            recalled = reset * F.linear(state, weight[cut:], offset[cut:])
        else:
            recalled = F.linear(reset * state, weight[cut:], offset[cut:])
        return [(1 - update) * _activation(candidate, clip, projected[:, cut:] + recalled) + update * state]

    return _recur(cell, (x, weights, recurrence, bias, lengths), [hidden], direction, hidden_size, layout)


@rule("LSTM", outputs=3)
def lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Activations = ("Sigmoid", "Tanh", "Tanh", "Sigmoid", "Tanh", "Tanh"),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> Any:
    def cell(side: int, projected: Array, weight: Array, offset: Array, states: list[Array]) -> list[Array]:
        (state, kept), (gate, candidate, squash) = states, activations[3 * side : 3 * side + 3]
        *gates, new = manipulation.split(projected + F.linear(state, weight, offset), 4, axis=1)

        def opened(number: int, seen: Array) -> Array:
            """The gates are those for input, output and forgetting."""
            total = gates[number]
            total = total if peepholes is None else total + peepholes[side].reshape((3, -1))[number] * seen
            return _activation(gate, clip, total)

        kept = opened(2, kept) * kept + opened(0, kept) * _activation(candidate, clip, new)
        return [opened(1, kept) * _activation(squash, None, kept), kept]

    return _recur(cell, (x, weights, recurrence, bias, lengths), [hidden, memory], direction, hidden_size, layout)
