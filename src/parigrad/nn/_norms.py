"""Batch, group and channel norms as modules."""

from typing import Any

from parigrad.arrays import creation
from parigrad.arrays.array import Array
from parigrad.core.dtypes import as_dtype, float32, int64, widened
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.nn import functional as F
from parigrad.nn.module import Module
from parigrad.tracing.open_trace import depends_on_open_trace


class _ChannelNorm(Module):
    def __init__(self, channels: int, eps: float, affine: bool, bias: bool, device: str | None, dtype: Any) -> None:
        self.eps, self.affine = eps, affine
        self.weight = creation.ones(channels, dtype, device=device) if affine else None
        self.bias = creation.zeros(channels, dtype, device=device) if affine and bias else None


class _RunningNorm(_ChannelNorm):
    _ranks: tuple[int, ...]
    _running = ("running_mean", "running_var")
    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.momentum, self.track_running_stats = num_features, momentum, track_running_stats
        super().__init__(num_features, eps, affine, bias, device, dtype)
        wide = None if dtype is None else widened(as_dtype(dtype))
        for name, first in (
            ("running_mean", creation.zeros(num_features, wide, device=device)),
            ("running_var", creation.ones(num_features, wide, device=device)),
            ("num_batches_tracked", creation.zeros((), int64, device=device)),
        ):
            self.register_buffer(name, first if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for buffer, first in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer[...] = first

    def _is_tracking(self, x: Array) -> bool:
        return (
            self.training
            and self.track_running_stats
            and not (isinstance(x, Array) and depends_on_open_trace(x._value))
        )

    def _check_rank(self, x: Array) -> None:
        if x.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ShapeError(f"{type(self).__name__}: the input {x.shape} must have {ranks} axes.")


class _BatchNorm(_RunningNorm):
    """With `momentum=None` the running statistics are the plain average over all batches."""

    def forward(self, x: Array) -> Array:
        self._check_rank(x)
        seen, is_tracking = self.num_batches_tracked, self._is_tracking(x)
        momentum: float | Array = self.momentum or 0.0
        if is_tracking and seen is not None and self.momentum is None:
            momentum = 1 / (seen + 1).astype(x.dtype if x.dtype.itemsize == 8 else float32)
        mean, variance = (self.running_mean, self.running_var) if is_tracking or not self.training else (None, None)
        out = F.batch_norm(x, mean, variance, self.weight, self.bias, self.training or mean is None, momentum, self.eps)
        if is_tracking and seen is not None:
            seen += 1
        return out


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, x: Array) -> Array:
        self._check_rank(x)
        batch = x[None] if x.ndim == self._ranks[0] else x
        running = (self.running_mean, self.running_var) if self._is_tracking(x) or not self.training else (None, None)
        state = *running, self.weight, self.bias
        uses_input = self.training or not self.track_running_stats
        return F.instance_norm(batch, *state, uses_input, self.momentum or 0.0, self.eps).reshape(x.shape)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)


class GroupNorm(_ChannelNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"GroupNorm: num_groups is {num_groups}. Use a divisor of the {num_channels} channels.")
        self.num_groups, self.num_channels = num_groups, num_channels
        super().__init__(num_channels, eps, affine, bias, device, dtype)

    def forward(self, x: Array) -> Array:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm2d(_ChannelNorm):
    """Over the channels of [N, C, H, W], at each pixel."""

    def __init__(
        self, num_channels: int, eps: float = 1e-6, affine: bool = True, device: str | None = None, dtype: Any = None
    ) -> None:
        self.num_channels = num_channels
        super().__init__(num_channels, eps, affine, True, device, dtype)

    def forward(self, x: Array) -> Array:
        return F.layer_norm_2d(x, self.weight, self.bias, eps=self.eps)
