"""Activations and dropout as modules."""

import sys
from typing import Any

from parigrad.arrays import creation
from parigrad.arrays.array import Array
from parigrad.arrays.writes import check_result_is_kept
from parigrad.core.dtypes import float32
from parigrad.nn import functional as F
from parigrad.nn.module import Module


class _TakesInplace(Module):
    """The compiler reuses memory by itself, and the input keeps its values, so a call must not drop the result."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.inplace:
            check_result_is_kept(f"{type(self).__name__}(inplace=True)", sys._getframe(1))
        return super().__call__(*args, **kwargs)


class ReLU(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.relu(x)


class ReLU6(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.relu6(x)


class LeakyReLU(_TakesInplace):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, x: Array) -> Array:
        return F.leaky_relu(x, self.negative_slope)


class ELU(_TakesInplace):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, x: Array) -> Array:
        return F.elu(x, self.alpha)


class CELU(_TakesInplace):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, x: Array) -> Array:
        return F.celu(x, self.alpha)


class SELU(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.selu(x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Array) -> Array:
        return F.gelu(x, self.approximate)


class SiLU(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.silu(x)


class Mish(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.mish(x)


class Tanh(Module):
    def forward(self, x: Array) -> Array:
        return F.tanh(x)


class Sigmoid(Module):
    def forward(self, x: Array) -> Array:
        return F.sigmoid(x)


class LogSigmoid(Module):
    def forward(self, x: Array) -> Array:
        return F.logsigmoid(x)


class Hardtanh(_TakesInplace):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Array) -> Array:
        return F.hardtanh(x, self.min_val, self.max_val)


class Hardsigmoid(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.hardsigmoid(x)


class Hardswish(_TakesInplace):
    def forward(self, x: Array) -> Array:
        return F.hardswish(x)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Array) -> Array:
        return F.softplus(x, self.beta, self.threshold)


class Softsign(Module):
    def forward(self, x: Array) -> Array:
        return F.softsign(x)


class PReLU(Module):
    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: str | None = None, dtype: Any = None
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = creation.full((num_parameters,), init, float32 if dtype is None else dtype, device=device)

    def forward(self, x: Array) -> Array:
        return F.prelu(x, self.weight)


class _AlongAxis(Module):
    def __init__(self, axis: int = -1, *, dim: int | None = None) -> None:
        """`dim` is PyTorch's name for `axis`."""
        self.axis = axis if dim is None else dim


class Softmax(_AlongAxis):
    def forward(self, x: Array) -> Array:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    def forward(self, x: Array) -> Array:
        return F.log_softmax(x, self.axis)


class GLU(_AlongAxis):
    def forward(self, x: Array) -> Array:
        return F.glu(x, self.axis)


class CosineSimilarity(_AlongAxis):
    def __init__(self, axis: int = 1, eps: float = 1e-8, *, dim: int | None = None) -> None:
        super().__init__(axis, dim=dim)
        self.eps = eps

    def forward(self, x1: Array, x2: Array) -> Array:
        return F.cosine_similarity(x1, x2, self.axis, self.eps)


class _DropoutBase(_TakesInplace):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = p


class Dropout(_DropoutBase):
    def forward(self, x: Array) -> Array:
        return F.dropout(x, self.p, self.training)


class Dropout1d(_DropoutBase):
    def forward(self, x: Array) -> Array:
        return F.dropout1d(x, self.p, self.training)


class Dropout2d(_DropoutBase):
    def forward(self, x: Array) -> Array:
        return F.dropout2d(x, self.p, self.training)
