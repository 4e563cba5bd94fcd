"""`check`, whose machinery loads at its first call."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from parigrad.core.errors import DTypeError

if TYPE_CHECKING:
    from parigrad.parity.report import Report


def check(f: Callable[..., Any], *args: Any, device: str | None = None, grad: bool = False) -> "Report":
    """Runs the compiled `f(*args)` one kernel at a time, and compares each with float64 on that kernel's own inputs.

    It first compares the whole plan with `f` as it was recorded, to find a compiler pass that changed the results.
    `device` names the device to check, wherever the arrays are. `grad` also checks the gradients for every
    floating-point argument and every module. No array, optimizer or random stream changes.
    """
    from parigrad.parity.tracing import check_call

    if not callable(f):
        raise DTypeError(f"check needs a function, not a {type(f).__name__}. Pass its arguments after it: check(f, x).")
    return check_call(f, args, device, grad)
