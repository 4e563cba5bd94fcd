"""Marks where PyTorch's autograd would not follow the ops, which `torch.export` forgets."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import RULES


@torch.library.custom_op("parigrad::in_autograd_function", mutates_args=())
def _in_autograd_function(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def _refuse_derivative(residuals: Any, cotangent: Any) -> Any:
    raise pg.TraceError(
        "the model uses a torch.autograd.Function, whose backward from_torch cannot convert. Write it with ordinary "
        "ops and detach(), or train through torch.compile."
    )


_in_autograd_function.register_fake(torch.empty_like)
_without_derivative = pg.custom_vjp(lambda x: x)
_without_derivative.defvjp(lambda x: (x, None), _refuse_derivative)
RULES[torch.ops.parigrad.in_autograd_function.default] = _without_derivative


def _stopped(x: torch.Tensor) -> torch.Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return x
    # Only `Function.forward` and inference mode turn off forward-mode derivatives too.
    is_plain = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    return x.detach() if is_plain else _in_autograd_function(x)


class GradientStops(torch.overrides.TorchFunctionMode):
    """Detaches `x.data` and whatever is computed under `no_grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" and func.__self__ is torch.Tensor.data:
            return args[0].detach()
        if name == "__set__" and func.__self__ is torch.Tensor.data:
            raise pg.TraceError("from_torch cannot follow an assignment to .data. Write x.data.copy_(...) instead.")
        if name == "register_hook":
            raise pg.TraceError("from_torch cannot convert backward hooks. Remove them, or use torch.compile.")
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            return func(*args[:1], *tree_map_only(torch.Tensor, _stopped, args[1:]), **kwargs)
        return tree_map_only(
            torch.Tensor, lambda x: x if any(x is arg for arg in args) else _stopped(x), func(*args, **kwargs)
        )
