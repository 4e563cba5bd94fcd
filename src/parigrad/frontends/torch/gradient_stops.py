"""Marks where PyTorch's autograd would not follow the ops, which `torch.export` forgets."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from parigrad.frontends import namespace as pg

_KEEP_VALUES = frozenset(
    "as_strided_ detach_ resize_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_".split()  # noqa: SIM905
)


def _inexact(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]


def _written(name: str, args: Any, kwargs: Any) -> list[Any]:
    is_method = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES)
    return _inexact(args[:1] if is_method or kwargs.get("inplace") else kwargs.get("out"))


def _base(x: Any) -> Any:
    return x if x._base is None else x._base


class GradientStops(torch.overrides.TorchFunctionMode):
    """Detaches `x.data` and whatever is computed under `no_grad`.

    A write there, or through a detached tensor, changes the values of the memory's owner and leaves it its gradient.
    """

    def __init__(self, buffers: Iterable[Any]) -> None:
        super().__init__()
        self._constants = WeakIdKeyDictionary(dict.fromkeys(buffers))  # They have no gradient to keep.
        self._owners = WeakIdKeyDictionary()  # For each detached tensor, the one that owns its memory.
        self._regained = WeakIdKeyDictionary()  # Detached tensors to which a write has given a gradient.
        self._frozen = WeakIdKeyDictionary()  # Those for which `forward` has turned `requires_grad` off.

    def check_read(self, values: Any) -> None:
        if any(_base(x) in self._regained for x in _inexact(values)):
            raise pg.TraceError(
                "from_torch cannot follow a gradient that is written into a detached tensor. Use x.detach().clone()."
            )

    def _owner(self, x: Any) -> Any:
        return self._owners.get(_base(x), _base(x))

    def _detached(self, x: Any) -> Any:
        self._owners[alias := x.detach()] = self._owner(x)
        return alias

    def _stopped(self, x: Any, args: Any) -> Any:
        if not _inexact(x) or any(x is y for y in args):
            return x
        if any(_base(x) is _base(y) for y in _inexact(args)):
            return self._detached(x)
        self._constants[fresh := x.detach().clone()] = None  # Export would detach what is later written to an alias.
        return fresh

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, is_followed = getattr(func, "__name__", ""), kwargs or {}, torch.is_grad_enabled()
        if torch.compiler.is_dynamo_compiling() and is_followed and name != "__get__":
            return func(*args, **kwargs)  # Dynamo traces the branches of `torch.cond`, and this mode with them.
        if name == "requires_grad_" or (name == "__set__" and func.__self__ is torch.Tensor.requires_grad):
            return self._set_requires_grad(func, args, kwargs)
        if self._frozen:
            args, kwargs = tree_map_only(self._frozen.__contains__, self._detached, (args, kwargs))
        if name == "detach" or (name == "__get__" and func.__self__ is torch.Tensor.data):
            return self._detached(args[0])
        if name == "detach_" and _inexact(args) and self._owner(args[0]) not in self._constants:
            with torch.no_grad():
                return func(args[0].copy_(args[0].detach()))
        if name == "__set__" and func.__self__ is torch.Tensor.data:
            raise pg.TraceError("from_torch cannot follow an assignment to .data. Write x.data.copy_(...) instead.")
        if name == "register_hook":
            raise pg.TraceError("from_torch cannot convert backward hooks. Remove them, or use torch.compile.")
        if name == "backward":
            raise pg.TraceError("from_torch cannot follow a call of backward(). Use torch.autograd.grad.")
        written = _written(name, args, kwargs)
        if is_followed and self._regained:
            self.check_read((args[1:] if written else args, kwargs))
        if hidden := [x for x in written if not is_followed or _base(x) in self._owners]:
            return self._hidden_write(hidden, func, args, kwargs)
        for x in written:
            self._constants.pop(_base(x), None)
        result = func(*args, **kwargs)
        return result if is_followed else tree_map_only(torch.Tensor, lambda x: self._stopped(x, args), result)

    def _set_requires_grad(self, func: Any, args: Any, kwargs: Any) -> Any:
        x, was_required = args[0], args[0].requires_grad
        result = func(*args, **kwargs)
        if x.requires_grad:
            self._frozen.pop(x, None)
        elif was_required:
            self._frozen[x] = None
        return result

    def _hidden_write(self, targets: list[Any], func: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(x.requires_grad for x in _inexact(args[1:])):
            self._regained.update(dict.fromkeys(map(_base, targets)))
        owners = [self._owner(x) for x in targets]
        olds = [None if owner in self._constants else owner.clone() for owner in owners]
        result = func(*args, **kwargs)
        with torch.no_grad():
            for owner, old in zip(owners, olds, strict=True):
                new = owner.detach()  # What is taken from it is zero, and has the old gradient.
                owner.copy_(new if old is None else new - torch.where(old.isfinite(), old.detach() - old, 0))
        return result
