"""Recurrent layers and their cells, with PyTorch's arguments and parameter names."""

import math
from typing import Any

from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.matrix_products import product
from parigrad.arrays.operands import as_node, product_operands
from parigrad.core.dtypes import FLOATS, float32
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.modes import modes
from parigrad.core.shapes import Shape, as_shape
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.library.recurrent.op import GATES, RECURRENT
from parigrad.nn import functional as F
from parigrad.nn.module import Module
from parigrad.ops.views import concat


def _checked(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ArgumentError(f"RNN: nonlinearity={nonlinearity!r} is unknown. Use 'tanh' or 'relu'.")
    return nonlinearity


class _Recurrent(Module):
    """Holds sets of weights, whose names differ in their suffix."""

    def __init__(self, cell: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        self.input_size, self.hidden_size = as_shape((input_size, hidden_size))
        if not hidden_size or not 0 <= proj_size < hidden_size:
            raise ArgumentError(
                f"{type(self).__name__}: hidden_size must be 1 or more, and above any proj_size, not {hidden_size}."
            )
        self._cell, self.bias, self._projects = cell, bias, proj_size > 0
        self._widths = (proj_size or hidden_size, hidden_size) if cell == "lstm" else (hidden_size,)

    def _add_weights(self, suffix: str, inputs: int, device: str | None, dtype: Any) -> None:
        rows = GATES[self._cell] * self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, self._widths[0])}
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        shapes |= {"weight_hr": self._widths} if self._projects else {}
        for name, shape in shapes.items():
            setattr(self, name + suffix, self._new_weight(shape, device, float32 if dtype is None else dtype))

    def _new_weight(self, shape: Shape, device: str | None, dtype: Any) -> Array:
        bound = 1 / math.sqrt(self.hidden_size)
        return random.uniform(shape, -bound, bound, device=device, dtype=dtype)

    def _input(self, x: Array, ranks: tuple[int, int]) -> Node:
        node, name = as_node(x), type(self).__name__
        check_dtype(name, node.dtype, FLOATS)
        if node.ndim not in ranks or node.shape[-1] != self.input_size:
            raise ShapeError(
                f"{name}: the input {node.shape} must have {ranks[1]} axes, or {ranks[0]} without a batch, and end in "
                f"input_size={self.input_size}."
            )
        return node

    def _states(self, hx: Any, leading: Shape, x: Node) -> list[Node]:
        shapes = [(*leading, width) for width in self._widths]
        if hx is None:
            return [x.filled(0, shape) for shape in shapes]
        states = [as_node(state, x.device) for state in (hx if isinstance(hx, tuple | list) else [hx])]
        if (found := [state.shape for state in states]) != shapes:
            wanted = f"a pair (h, c) of shapes {shapes}" if self._cell == "lstm" else f"one array of shape {shapes[0]}"
            raise ShapeError(f"{type(self).__name__}: for this input the state must be {wanted}, not {found}.")
        return states

    def _run(self, suffix: str, xs: Node, states: list[Node], reverse: bool = False) -> tuple[Node, list[Node]]:
        """Every h for xs [T,B,I], and the last states."""
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * self._projects]
        xs, inward, weight, *rest = product_operands(Array(xs), *(getattr(self, name + suffix) for name in names))
        biases, projection = rest[: 2 * self.bias], rest[2 * self.bias :]
        h, memory = states[0].astype(xs.dtype), [c.astype(xs.wide().dtype) for c in states[1:]]
        results = RECURRENT.all(
            product(xs, inward.transposed(), *biases[:1]),
            weight,
            biases[1] if biases else weight.filled(0, weight.shape[:1]),
            h,
            *memory,
            *projection,
            cell=self._cell,
            reverse=reverse,
            keeps=bool(modes.derivatives),
            tf32=modes.matmul_precision == "tf32" and xs.dtype is float32,
        )
        return results[len(states)], [last.astype(xs.dtype) for last in results[: len(states)]]

    def _public(self, states: list[Node]) -> Any:
        return tuple(map(Array, states)) if self._cell == "lstm" else Array(states[0])


class _RecurrentCell(_Recurrent):
    def __init__(
        self, cell: str, input_size: int, hidden_size: int, bias: bool, device: str | None, dtype: Any
    ) -> None:
        super().__init__(cell, input_size, hidden_size, bool(bias))
        self._add_weights("", input_size, device, dtype)

    def forward(self, x: Array, hx: Any = None) -> Any:
        """The next state, from x [batch, input_size] or [input_size]."""
        node = self._input(x, (1, 2))
        leading, batch = node.shape[:-1], math.prod(node.shape[:-1])
        states = [state.reshape((batch, self.hidden_size)) for state in self._states(hx, leading, node)]
        _, lasts = self._run("", node.reshape((1, batch, self.input_size)), states)
        return self._public([last.reshape((*leading, self.hidden_size)) for last in lasts])


class RNNCell(_RecurrentCell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(_checked(nonlinearity), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class GRUCell(_RecurrentCell):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__("gru", input_size, hidden_size, bias, device, dtype)


class LSTMCell(_RecurrentCell):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__("lstm", input_size, hidden_size, bias, device, dtype)


class _Layers(_Recurrent):
    _cell: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        if proj_size and self._cell != "lstm":
            raise ArgumentError(f"{name}: only an LSTM takes proj_size. Leave it out.")
        if not isinstance(num_layers, int) or num_layers < 1:
            raise ArgumentError(f"{name}: num_layers must be 1 or more, not {num_layers!r}.")
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"{name}: dropout must be from 0 to 1, not {dropout}.")
        super().__init__(self._cell, input_size, hidden_size, bool(bias), proj_size)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            inputs = len(self._directions) * self._widths[0] if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", inputs, device, dtype)

    def forward(self, x: Array, hx: Any = None) -> tuple[Array, Any]:
        """The last layer's output at each step, and the last state of each layer and direction.

        `x` is [length, batch, input_size], with `batch_first` [batch, length, input_size], or [length, input_size].
        """
        node = self._input(x, (2, 3))
        is_batched = node.ndim == 3
        order = (1, 0, 2) if is_batched and self.batch_first else (0, 1, 2)
        xs = node.permute(*order) if is_batched else node.reshape((node.shape[0], 1, self.input_size))
        length, batch, _ = xs.shape
        if not length:
            raise ShapeError(f"{type(self).__name__}: the input {node.shape} has no steps. Give it at least one.")
        leading = (self.num_layers * len(self._directions), *[batch] * is_batched)
        states = self._states(hx, leading, xs)
        lasts: list[list[Node]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                xs = as_node(F.dropout(Array(xs), self.dropout, self.training))
            outputs = []
            for direction in self._directions:
                starts = [state.slice(0, len(lasts), 1).reshape((batch, state.shape[-1])) for state in states]
                hs, ends = self._run(f"_l{layer}{direction}", xs, starts, reverse=bool(direction))
                outputs.append(hs)
                lasts.append(ends)
            xs = concat(outputs, 2)
        stacks = [concat(each, 0).reshape((*leading, each[0].shape[1])) for each in zip(*lasts, strict=True)]
        return Array(xs.permute(*order) if is_batched else xs.reshape((length, xs.shape[2]))), self._public(stacks)

    def flatten_parameters(self) -> None:
        """PyTorch's models call it to lay out their weights for cuDNN. Here any layout serves."""


class RNN(_Layers):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        """The other arguments are those of `GRU`."""
        self._cell = self.nonlinearity = _checked(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **options)


class GRU(_Layers):
    _cell = "gru"


class LSTM(_Layers):
    """Its state is a pair `(h, c)`."""

    _cell = "lstm"
