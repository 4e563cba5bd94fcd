"""`from_torch`: a PyTorch module as one of ours."""

import enum
from typing import Any, NoReturn, Self

import numpy as np
import torch

from parigrad.arrays.writes import note_write
from parigrad.backends import current_device
from parigrad.core import trees
from parigrad.core.sizes import is_at_least, is_sized
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.conversion import from_tensor, to_tensor
from parigrad.frontends.torch.exporting import (
    CallSignature,
    ContainerNumber,
    ExportedCall,
    Exporter,
    OutputNumber,
    named_tensors,
)
from parigrad.frontends.torch.interpreter import run_graph
from parigrad.frontends.torch.structures import replaced, taken_apart
from parigrad.nn.module import Module

_PLAIN = (type(None), bool, int, float, str, type, enum.Enum, torch.dtype, torch.device)


class TorchSubmodule(Module):
    """The parameters, buffers and mode of one part of a converted model. Its work is part of the whole's graph."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise pg.StateError(
            "a part of a converted model cannot be called or hooked alone. Pass that part to from_torch, or add the "
            "hook to the original before you convert it."
        )

    register_forward_hook = register_forward_pre_hook = forward


class TorchModule(Module):
    """A converted model. It exports the original again whenever a call fits none of the graphs that it has."""

    def __init__(self, original: Any) -> None:
        exporter = Exporter(original)
        self._exporter = lambda: exporter  # Behind a function, so that `compile` guards none of PyTorch's objects.
        _mirror(original, self, {id(original): self})

    def _member(self, path: str) -> Any:
        member: Any = self
        for name in path.split(".") if path else ():
            member = getattr(member, name, None)
        return member

    def train(self, mode: bool = True) -> Self:
        """The original's own `train` decides, since it may keep some of its parts in evaluation mode."""
        for path, training in self._exporter().modes_after_train(mode).items():
            self._member(path).training = training
        return self

    def _prepare(self, args: Any, kwargs: Any) -> tuple[ExportedCall, dict[Any, pg.Array], list[Any], list[Any]]:
        """The graph for this call, the arrays that it may read or write, and the tensors and containers given."""
        exporter = self._exporter()
        modules = {path: self._member(path) for path, _ in exporter.model.named_modules()}
        tensors = named_tensors(exporter.model)
        state: dict[Any, pg.Array] = {name: self._member(name) for name in tensors}
        changed = [path for path, module in modules.items() if path and type(module) is not TorchSubmodule]
        changed += [name for name, x in state.items() if not isinstance(x, pg.Array) or x.shape != tensors[name].shape]
        if changed:
            raise pg.StateError(f"{changed[0]} was replaced after from_torch. Change the original, and convert again.")
        device = next((x.device for x in state.values()), None)
        given, structure, containers = taken_apart((args, dict(sorted(kwargs.items()))))
        leaves = [_as_argument(leaf, device) for leaf in given]
        given = [x for x, leaf in zip(given, leaves, strict=True) if isinstance(leaf, pg.Array)]
        arrays = [leaf for leaf in leaves if isinstance(leaf, pg.Array)]
        signature = CallSignature(
            structure,
            tuple((x.dtype, x.ndim) if isinstance(x, pg.Array) else (x.__class__, x) for x in leaves),
            tuple(module.training for module in modules.values()),
            tuple(x.dtype for x in state.values()),
            any(is_sized(n) and not is_at_least(n, 1) for x in arrays for n in x.shape),
        )
        call = exporter.exported(signature, [x.shape for x in arrays])
        return call, state | dict(enumerate(arrays)), given, containers

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call, arrays, given, containers = self._prepare(args, kwargs)
        written = [given[n] for n in call.targets if isinstance(n, int)] + [containers[n] for n in call.edits]
        held = [x for name, x in arrays.items() if isinstance(name, str)]
        if any(sum(x is y for y in (*given, *containers, *held)) > 1 for x in written):
            raise pg.ArgumentError("the model writes to an argument that it was given twice. Pass a copy.")
        with pg.default_device(next((x.device for x in arrays.values()), current_device())):
            inputs = [from_tensor(x) if isinstance(x, torch.Tensor) else arrays[x].copy() for x in call.sources]
            outputs = run_graph(call.graph_module, inputs)
        writes = *zip(call.targets, outputs, strict=False), *zip(call.rebound[::-1], outputs[::-1], strict=False)
        for target, values in writes:
            array = arrays[target]
            array._value = (pg.stop_gradient(values) if isinstance(target, str) else values)._value
            note_write(array)
            if isinstance(target, int):
                _write_back(given[target], array)
        results = [x.copy() if isinstance(x, pg.Array) else x for x in outputs[len(call.targets) :]]
        result, edits = replaced(
            (call.result, call.edits),
            (OutputNumber, ContainerNumber),
            lambda number: (results if isinstance(number, OutputNumber) else containers)[number],
        )
        for number, contents in edits.items():
            trees.refill(containers[number], contents)
        return result


def _write_back(given: Any, array: pg.Array) -> None:
    if isinstance(given, torch.Tensor):
        given.detach().copy_(to_tensor(array))
    elif isinstance(given, np.ndarray):
        given[...] = array.numpy()


def _as_argument(leaf: Any, device: str | None) -> Any:
    if isinstance(leaf, torch.Tensor):
        return from_tensor(leaf, device)
    if isinstance(leaf, np.ndarray):
        return pg.asarray(leaf, device=device)
    if isinstance(leaf, np.generic):
        return leaf.item()
    if not isinstance(leaf, (pg.Array, *_PLAIN)):
        raise pg.DTypeError(
            f"a converted model cannot take a {type(leaf).__name__}. Pass arrays, numbers, strings and None, alone or "
            "in tuples, lists, dicts and plain objects."
        )
    return leaf


def _mirror(original: Any, module: Module, made: dict[int, Any]) -> None:
    """Gives `module` the members of `original`. `made` has those met so far, so that ties are kept."""
    module.training = original.training
    for name, tensor in (*original._parameters.items(), *original._buffers.items()):
        if tensor is None:
            continue
        if id(tensor) not in made:
            made[id(tensor)] = from_tensor(tensor)
        module._add_member(name, made[id(tensor)], pg.Array)
        if name in original._buffers:
            module.register_buffer(name, made[id(tensor)], name not in original._non_persistent_buffers_set)
        elif not tensor.requires_grad:
            module._frozen |= {name}
    for name, child in original._modules.items():
        if child is not None:
            if id(child) not in made:
                _mirror(child, made.setdefault(id(child), TorchSubmodule()), made)
            module.add_module(name, made[id(child)])


def convert(module: Any, args: Any, kwargs: Any) -> Module:
    if not isinstance(module, torch.nn.Module):
        raise pg.DTypeError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}.")
    if any(map(torch.nn.parameter.is_lazy, named_tensors(module).values())):
        raise pg.StateError("from_torch: the module has lazy parameters, which have no shape yet. Call it once first.")
    members = *module.modules(), *module.parameters()
    if any(x._backward_hooks or getattr(x, "_backward_pre_hooks", None) for x in members):
        raise pg.ArgumentError("from_torch cannot convert backward hooks. Remove them, or use torch.compile.")
    converted = TorchModule(module)
    converted._prepare(args, kwargs)  # So that what cannot be converted is refused here.
    return converted
