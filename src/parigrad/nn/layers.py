"""Layers, with PyTorch's names, parameter names, layouts and initial distributions."""

import math
from typing import Any

from parigrad.arrays import creation, random
from parigrad.arrays.array import Array
from parigrad.core.dtypes import float32, float64
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis, as_integers, as_shape
from parigrad.nn import functional as F
from parigrad.nn.module import Module


class Linear(Module):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        self.in_features, self.out_features = as_shape((in_features, out_features))
        bound = 1 / math.sqrt(in_features) if in_features else 0
        where: dict[str, Any] = {"device": device, "dtype": float32 if dtype is None else dtype}
        self.weight = random.uniform((out_features, in_features), -bound, bound, **where)
        self.bias = random.uniform((out_features,), -bound, bound, **where) if bias else None

    def forward(self, x: Array) -> Array:
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = random.normal(
            (num_embeddings, embedding_dim), device=device, dtype=float32 if dtype is None else dtype
        )
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def forward(self, indices: Array) -> Array:
        return F.embedding(indices, self.weight, self.padding_idx)


class _Norm(Module):
    def __init__(self, shape: Any, eps: float, weight: bool, bias: bool, device: str | None, dtype: Any) -> None:
        self.normalized_shape, self.eps = as_shape(shape), eps
        self.weight = creation.ones(shape, dtype, device=device) if weight else None
        self.bias = creation.zeros(shape, dtype, device=device) if bias else None

    def _apply(self, norm: Any, x: Array, eps: float) -> Array:
        """Joins the normalised axes into one."""
        first, width = x.ndim - len(self.normalized_shape), math.prod(self.normalized_shape)
        if x.shape[first:] != self.normalized_shape:
            raise ShapeError(f"{type(self).__name__}: the input {x.shape} must end in {self.normalized_shape}.")
        affine = [None if array is None else array.reshape(width) for array in (self.weight, self.bias)]
        return norm(x.reshape((*x.shape[:first], width)), *affine, eps=eps).reshape(x.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, elementwise_affine and bias, device, dtype)

    def forward(self, x: Array) -> Array:
        return self._apply(F.layer_norm, x, self.eps)


class RMSNorm(_Norm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        """Without `eps` it is float32's epsilon, or float64's for such an input, as in PyTorch."""
        self._default_eps = 2.0**-23 if eps is None else None
        super().__init__(normalized_shape, 2.0**-23 if eps is None else eps, elementwise_affine, False, device, dtype)

    def forward(self, x: Array) -> Array:
        is_finer = x.dtype == float64 and self.eps == self._default_eps
        return self._apply(F.rms_norm, x, 2.0**-52 if is_finer else self.eps)


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer."""

    def forward(self, x: Array) -> Array:
        return x.copy()


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Array) -> Array:
        shape = x.shape or (1,)
        first, last = as_axis(self.start_dim, len(shape)), as_axis(self.end_dim, len(shape))
        if first > last:
            raise ArgumentError(f"Flatten: axis {self.start_dim} of {shape} comes after {self.end_dim}. Swap them.")
        return x.reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


class Unflatten(Module):
    """Splits one axis into several, of which one may be given as -1."""

    def __init__(self, dim: int, unflattened_size: Any) -> None:
        self.dim, self.unflattened_size = dim, as_integers(unflattened_size, "unflattened_size")

    def forward(self, x: Array) -> Array:
        axis = as_axis(self.dim, x.ndim)
        known = math.prod(size for size in self.unflattened_size if size != -1)
        sizes = [x.shape[axis] // (known or 1) if size == -1 else size for size in self.unflattened_size]
        if math.prod(sizes) != x.shape[axis] or self.unflattened_size.count(-1) > 1:
            raise ShapeError(
                f"Unflatten: cannot split axis {self.dim} of {x.shape} into {self.unflattened_size}. "
                f"Give sizes whose product is {x.shape[axis]}, with at most one -1."
            )
        return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
