"""Changes a thread's setting for the length of a `with` block, in a way that Ctrl-C cannot make permanent.

Ctrl-C can land in `contextlib`'s own code, and skip a block's exit. Its generator is then closed only when the
traceback is dropped, after the blocks around it have ended. To put back what it found would reopen those for good.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_EXIT = contextlib._GeneratorContextManager.__exit__.__code__


@contextlib.contextmanager
def using_setting(settings: threading.local, name: str, value: Any) -> Iterator[None]:
    """The setting's default is the attribute of its class."""
    previous = getattr(settings, name)
    try:
        setattr(settings, name, value)
        yield
    except GeneratorExit:
        previous = value_after_close(settings, name, value, previous)
        raise
    finally:
        setattr(settings, name, previous)


def value_after_close(settings: threading.local, name: str, value: Any, previous: Any) -> Any:
    """For a context manager's generator that gets `GeneratorExit`. If that is late, only an outermost block acts."""
    closer, present = sys._getframe(1).f_back, getattr(settings, name)
    is_on_time = closer is not None and closer.f_code is _EXIT  # The block is in a generator that is being closed.
    return previous if is_on_time or (present is value and previous is getattr(type(settings), name)) else present
