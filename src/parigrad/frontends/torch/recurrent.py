"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` whole. `torch.export` would unroll them, in a graph for each length."""

from collections.abc import Iterator
from typing import Any

import torch

from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import RULES
from parigrad.library.recurrent.op import GATES
from parigrad.nn._recurrent import _Layers

_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

torch.library.define(
    "parigrad::recurrent",
    "(str cell, Tensor x, Tensor[] states, Tensor[] weights, bool bias, int layers, float dropout, bool training, "
    "bool bidirectional, bool batch_first) -> Tensor[]",
)


@torch.library.register_fake("parigrad::recurrent")
def _result_types(cell: str, x: Any, states: Any, *options: Any) -> list[torch.Tensor]:
    *_, bidirectional, _ = options
    outputs = x.new_empty((*x.shape[:2], states[0].shape[-1] * (1 + bidirectional)))
    return [outputs, *(state.new_empty(state.shape) for state in states)]


class WholeRecurrences(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and len(args) == 9 and isinstance(args[3], bool) and not torch.is_autocast_enabled("cpu"):
            x, states, *rest = args
            states = list(states) if func is torch.lstm else [states]
            return tuple(torch.ops.parigrad.recurrent(_CELLS[func], x, states, *rest))
        return func(*args, **(kwargs or {}))


class _GivenWeights(_Layers):
    """Our layer, over weights that come in the order in which it would draw them."""

    def __init__(self, cell: str, weights: Iterator[pg.Array], *options: Any) -> None:
        self._cell, self._next_weight = cell, lambda: next(weights)
        super().__init__(*options)

    def _new_weight(self, *_: Any) -> pg.Array:
        return self._next_weight()


def _recurrent(
    cell: str, x: pg.Array, states: list[pg.Array], weights: list[pg.Array], *options: Any
) -> list[pg.Array]:
    bias, layers, dropout, training, bidirectional, batch_first = options
    width, hidden = weights[1].shape[1], weights[0].shape[0] // GATES[cell]
    settings = layers, bias, batch_first, dropout, bidirectional, 0 if width == hidden else width
    layer = _GivenWeights(cell, iter(weights), weights[0].shape[1], hidden, *settings).train(training)
    outputs, lasts = layer(x, states)
    return [outputs, *(lasts if cell == "lstm" else [lasts])]


RULES[torch.ops.parigrad.recurrent.default] = _recurrent
