"""`check`, whose machinery loads at its first call."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from parigrad.core.errors import DTypeError

if TYPE_CHECKING:
    from parigrad.parity.report import Report


def check(f: Callable[..., Any], *args: Any, device: str | None = None, grad: bool = False) -> "Report":
    """Runs the compiled `f(*args)` a kernel at a time, and holds each against float64 on that kernel's own inputs.

    First it holds the whole plan against `f` as it was recorded, to find a pass of the compiler that changed it.
    `device` runs it there, wherever the arrays are. `grad` adds the gradients for every floating argument and every
    module. No array, optimizer or random stream changes.
    """
    from parigrad.parity.tracing import check_call

    if not callable(f):
        raise DTypeError(f"check needs a function, not a {type(f).__name__}. Pass its arguments after it: check(f, x).")
    return check_call(f, args, device, grad)
