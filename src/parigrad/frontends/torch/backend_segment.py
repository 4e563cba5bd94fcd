"""One segment of an ATen graph, compiled by us and called with PyTorch's tensors."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from parigrad.arrays.array import Array
from parigrad.arrays.control import autocast
from parigrad.arrays.manipulation import broadcast_to, permute_dims
from parigrad.arrays.random import Stream, drawing_from
from parigrad.backends import available
from parigrad.core.devices import CPU, Device
from parigrad.core.errors import DeviceError
from parigrad.core.modes import using_mode
from parigrad.frontends.torch.backend_tensors import (
    InputLayout,
    borrowed,
    contiguous_base,
    example,
    inverse,
    memory_order,
    moved,
    tensor_of,
)
from parigrad.frontends.torch.interpreter import run_graph
from parigrad.transforms.compile import compile

Layouts = tuple[InputLayout | None, ...]


class _Result:
    """The layout that PyTorch expects of a result. The views that it takes later are valid only for that one."""

    def __init__(self, fake: torch.Tensor) -> None:
        self.dtype, self.device = fake.dtype, fake.device
        self.example_shape = tuple(map(example, fake.shape))
        self.order = memory_order([example(stride) for stride in fake.stride()])
        self._back = inverse(self.order)
        # An axis of one element may have any stride, from which PyTorch guesses the memory format of later results.
        is_fixed = all(type(n) is int for n in (*fake.shape, *fake.stride())) and 1 in self.example_shape
        self._strides = fake.stride() if is_fixed else None

    def tensor(self, array: Array | None, home: torch.device, taken: set[int]) -> torch.Tensor:
        if array is None:  # Such as the random state of an attention that has no dropout.
            return torch.zeros(self.example_shape, dtype=self.dtype, device=self.device)
        if array.size:
            tensor = tensor_of(array, home, taken).to(self.device)
        else:
            tensor = torch.empty(array.shape, dtype=self.dtype, device=self.device)
        shape = [tensor.shape[axis] for axis in self._back]
        strides = [tensor.stride(axis) for axis in self._back]
        if self._strides is not None:
            strides = [a if n == 1 else b for n, a, b in zip(shape, self._strides, strides, strict=True)]
        return tensor.as_strided_(shape, strides)  # In place, since autograd forbids some writes to a view.


def compile_segment(module: fx.GraphModule, home: torch.device, device: Device | None) -> Callable[..., Any]:
    """The tensors are on `home`, and the work runs there too unless a `device` is given."""
    own = available(str(home))
    device = device or own
    if device is not own and own is not CPU:
        raise DeviceError(f"the option device='{device}' is for a model on the cpu, not on {home}. Leave it out.")
    results = [_Result(node.meta["val"]) for node in module.graph.output_node().args[0]]
    is_random = any(_draws(node) for node in module.graph.nodes)
    compiled: dict[Layouts, Callable[..., Any]] = {}

    def compiled_for(layouts: Layouts) -> Callable[..., Any]:
        def segment(*inputs: Any) -> list[Array | None]:
            sizes = iter(inputs[len(layouts) :])
            operands = [
                x if layout is None else _laid_out(x, layout, {axis: next(sizes) for axis in layout.expanded})
                for x, layout in zip(inputs, layouts, strict=False)
            ]
            outputs = zip(run_graph(module, operands), results, strict=True)
            return [None if x is None else permute_dims(x, result.order) for x, result in outputs]

        return compiled.setdefault(layouts, compile(segment))

    def parigrad_segment(*inputs: Any) -> list[torch.Tensor]:
        arguments, layouts, sizes, taken = [], [], [], set()
        for x in inputs:
            layout = None
            if isinstance(x, torch.Tensor):
                base, layout = contiguous_base(x if x.device == home else x.to(home))
                sizes += [x.shape[axis] for axis in layout.expanded] if layout else []
                if device is not own:
                    x = moved(base, device, isinstance(x, torch.nn.Parameter))
                elif (buffer := (x := borrowed(base, device))._node.buffer) is not None:
                    taken.add(buffer.address)
            arguments.append(x)
            layouts.append(layout)
        function = compiled.get(key := tuple(layouts)) or compiled_for(key)
        stream = drawing_from(_seeded_by_pytorch(home)) if is_random else contextlib.nullcontext()
        if home.type == "cuda":  # We have a stream of our own. Each result is finished when PyTorch gets it.
            torch.cuda.synchronize(home)
        with using_mode("device", device), autocast(None), stream:
            outputs = function(*arguments, *sizes)
        return [result.tensor(x, home, taken) for x, result in zip(outputs, results, strict=True)]

    return parigrad_segment


def _laid_out(base: Array, layout: InputLayout, extents: dict[int, int]) -> Array:
    x = permute_dims(base, inverse(layout.order))
    return broadcast_to(x, tuple(extents.get(axis, n) for axis, n in enumerate(x.shape)))


def _draws(node: fx.Node) -> bool:
    """Attention is tagged as random for its dropout, which our rules for it do not have."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in str(node.target)


def _seeded_by_pytorch(device: torch.device) -> Stream:
    """So that `torch.manual_seed` repeats our draws, as does the state that activation checkpointing restores."""
    first, second = torch.randint(1 << 32, (2,), device=device).tolist()
    return Stream((first, second))
