"""Convolutions, pools and other layers for images."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.core.dtypes import float32
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_shape
from parigrad.nn import functional as F
from parigrad.nn.functional._pooling import OutputSize
from parigrad.nn.functional._sliding import Sizes, each_axis
from parigrad.nn.module import Module


class _VisionLayer(Module):
    _function: ClassVar[Callable[..., Any]]

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if type(v) in (int, float, str, tuple) and k[0] != "_"}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class _Weighted(_VisionLayer):
    _rank: ClassVar[int]

    def _set_up(
        self, channels: tuple[int, int], kernel_size: Sizes, stride: Sizes, dilation: Sizes, groups: int
    ) -> None:
        name = type(self).__name__
        self.in_channels, self.out_channels, self.groups = as_shape((*channels, groups))
        if groups < 1 or self.in_channels % groups or self.out_channels % groups:
            raise ArgumentError(f"{name}: {groups} groups cannot share {channels} channels. Use a divisor of both.")
        self.kernel_size = each_axis(name, "kernel_size", kernel_size, self._rank)
        self.stride = each_axis(name, "stride", stride, self._rank)
        self.dilation = each_axis(name, "dilation", dilation, self._rank)

    def _draw(self, first: int, second: int, bias: bool, device: str | None, dtype: Any) -> None:
        shape = (first, second // self.groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:])) if second else 0
        where: dict[str, Any] = {"device": device, "dtype": float32 if dtype is None else dtype}
        self.weight = random.uniform(shape, -bound, bound, **where)
        self.bias = random.uniform((self.out_channels,), -bound, bound, **where) if bias else None


class _Conv(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        name, modes = type(self).__name__, ("zeros", "reflect", "replicate", "circular")
        self._set_up((in_channels, out_channels), kernel_size, stride, dilation, groups)
        if padding_mode not in modes:
            raise ArgumentError(
                f"{name}: the padding_mode {padding_mode!r} is unknown. Use one of: {', '.join(modes)}."
            )
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or set(self.stride) != {1}):
            raise ArgumentError(
                f"{name}: cannot pad by {padding!r}. Give numbers, 'valid', or 'same' at a stride of 1."
            )
        self.padding = padding if isinstance(padding, str) else each_axis(name, "padding", padding, self._rank, least=0)
        self.padding_mode = padding_mode
        self._draw(out_channels, in_channels, bias, device, dtype)

    def forward(self, x: Array) -> Array:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            totals = [(size - 1) * spacing for size, spacing in zip(self.kernel_size, self.dilation, strict=True)]
            totals = totals if isinstance(padding, str) else [2 * width for width in padding]
            widths = [width for total in reversed(totals) for width in (total // 2, total - total // 2)]
            x, padding = F.pad(x, widths, self.padding_mode), "valid"
        return type(self)._function(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        self._set_up((in_channels, out_channels), kernel_size, stride, dilation, groups)
        if padding_mode != "zeros":
            raise ArgumentError(f"{name}: the padding_mode {padding_mode!r} has no transpose here. Use 'zeros'.")
        self.padding = each_axis(name, "padding", padding, self._rank, least=0)
        self.output_padding = each_axis(name, "output_padding", output_padding, self._rank, least=0)
        self._draw(in_channels, out_channels, bias, device, dtype)

    def forward(self, x: Array, output_size: Sequence[int] | None = None) -> Array:
        """`output_size` chooses among the sizes that a strided convolution would map to that of `x`."""
        extra, rank = self.output_padding, self._rank
        if output_size is not None:
            wanted = each_axis(type(self).__name__, "output_size", tuple(output_size)[-rank:], rank)
            axes = zip(
                wanted, x.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation, strict=False
            )
            extra = tuple(size - ((n - 1) * s - 2 * p + (k - 1) * d + 1) for size, n, k, s, p, d in axes)
        function = type(self)._function
        return function(x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class Conv1d(_Conv):
    _rank, _function = 1, F.conv1d


class Conv2d(_Conv):
    _rank, _function = 2, F.conv2d


class Conv3d(_Conv):
    _rank, _function = 3, F.conv3d


class ConvTranspose1d(_ConvTranspose):
    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    _rank, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    _rank, _function = 3, F.conv_transpose3d


class _ConfiguredFunction(_VisionLayer):
    """A function of the input and of options, each of which is an attribute."""

    def __init__(self, **options: Any) -> None:
        self._options = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def forward(self, x: Array) -> Any:
        return type(self)._function(x, **{name: getattr(self, name) for name in self._options})


class _MaxPool(_ConfiguredFunction):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )


class MaxPool1d(_MaxPool):
    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    _function = F.max_pool2d


class MaxPool3d(_MaxPool):
    _function = F.max_pool3d


class AvgPool1d(_ConfiguredFunction):
    _function = F.avg_pool1d

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )


class _AvgPool(_ConfiguredFunction):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )


class AvgPool2d(_AvgPool):
    _function = F.avg_pool2d


class AvgPool3d(_AvgPool):
    _function = F.avg_pool3d


class _AdaptiveAvgPool(_ConfiguredFunction):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _function = F.adaptive_avg_pool3d


class _AdaptiveMaxPool(_ConfiguredFunction):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _function = F.adaptive_max_pool3d


class Upsample(_ConfiguredFunction):
    _function = F.interpolate

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__(
            size=size,
            scale_factor=scale_factor,
            mode=mode,
            align_corners=align_corners,
            recompute_scale_factor=recompute_scale_factor,
        )


class Unfold(_ConfiguredFunction):
    _function = F.unfold

    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        super().__init__(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Fold(_ConfiguredFunction):
    _function = F.fold

    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__(
            output_size=output_size, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
        )


class PixelShuffle(_ConfiguredFunction):
    _function = F.pixel_shuffle

    def __init__(self, upscale_factor: int) -> None:
        super().__init__(upscale_factor=upscale_factor)


class PixelUnshuffle(_ConfiguredFunction):
    _function = F.pixel_unshuffle

    def __init__(self, downscale_factor: int) -> None:
        super().__init__(downscale_factor=downscale_factor)
