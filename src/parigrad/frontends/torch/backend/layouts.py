"""How PyTorch's strided tensors follow from our arrays, which are contiguous."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from parigrad.arrays.array import Array
from parigrad.arrays.manipulation import broadcast_to, permute_dims
from parigrad.core.shapes import Shape, contiguous_strides

_TYPICAL_COUNT = 2  # The least that is no special case.


def example(size: Any) -> Any:
    """The value that a symbolic number had when it was traced, or `None` if it depends on a tensor's values."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def typical(size: Any) -> Any:
    """As `example`, with a guess for an integer that has none. It serves only to try a rule, or to order axes."""
    if not isinstance(size, torch.SymInt) or size.node.hint is not None:
        return example(size)
    known, expression = size.node.shape_env.backed_var_to_val, size.node.expr
    return int(expression.subs({x: known.get(x, _TYPICAL_COUNT) for x in expression.free_symbols}))


def memory_order(strides: Sequence[Any]) -> tuple[int, ...]:
    """The axes, from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -typical(strides[axis])))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some order of the axes is contiguous."""
    step = 1
    for axis in reversed(memory_order(strides)):
        if shape[axis] != 1 and strides[axis] != step:
            return 0 in shape
        step *= shape[axis]
    return True


class InputLayout(NamedTuple):
    """Transposes and broadcasts are redone inside our kernels, so only a tensor with gaps or overlaps is copied."""

    order: tuple[int, ...]
    expanded: tuple[int, ...]  # The axes whose stride is 0.
    has_gaps: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "InputLayout":
        if tensor.is_contiguous():
            return cls(tuple(range(tensor.ndim)), (), False)
        shape, strides = tensor.shape, tensor.stride()
        expanded = tuple(axis for axis, stride in enumerate(strides) if stride == 0 and shape[axis] > 1)
        has_gaps = not is_dense([1 if axis in expanded else n for axis, n in enumerate(shape)], strides)
        return cls(memory_order(strides), expanded, has_gaps)

    def base_shape(self, shape: Sequence[int]) -> Shape:
        return tuple(1 if axis in self.expanded else shape[axis] for axis in self.order)

    def base(self, tensor: torch.Tensor) -> torch.Tensor:
        """The contiguous tensor from which it follows."""
        for axis in self.expanded:
            tensor = tensor.narrow(axis, 0, 1)
        return tensor.permute(self.order).resolve_conj().resolve_neg().contiguous()

    def view(self, base: Array, shape: Sequence[int]) -> Array:
        return broadcast_to(permute_dims(base, inverse(self.order)), tuple(shape))


class ResultLayout:
    """The one that PyTorch's later views count on, unless it takes none and we prefer `channels_last`."""

    def __init__(self, fake: torch.Tensor, channels_last: bool = False) -> None:
        self.dtype = fake.dtype
        self.order = (0, *range(2, fake.ndim), 1) if channels_last else memory_order(fake.stride())
        self._back = inverse(self.order)
        # An axis of one element may have any stride, from which PyTorch guesses the memory format of later results.
        pairs = enumerate(zip(fake.shape, fake.stride(), strict=True))
        self._free = {axis: step for axis, (n, step) in pairs if type(n) is type(step) is int and n == 1}

    def shape_and_strides(self, base: Shape) -> tuple[list[int], list[int]]:
        steps = contiguous_strides(tuple(max(n, 1) for n in base))
        return [base[n] for n in self._back], [self._free.get(axis, steps[n]) for axis, n in enumerate(self._back)]
