"""Hears which functions run on this thread, through whichever of Python's two hooks is free."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_HOOKS = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)  # The first costs less.


class CallHook:
    """The hook slows all Python, so it is set only once something waits for a function."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Callable[[], None]]] = {}  # By the identity of the code, which is slow to hash.
        self._watchers: dict[int, Callable[[FrameType], None]] = {}
        self._ran: set[int] = set()
        self._hook: tuple[Any, Callable[[], Any], Callable[[Any], None]] | None = None
        self._is_over = False

    def before_first(self, code: CodeType, action: Callable[[], None]) -> None:
        """Does the action before the code runs, or now if it has run or no hook is free."""
        if id(code) in self._ran or not self._listen():
            action()
        else:
            self._waiting.setdefault(id(code), []).append(action)
            self._watchers.setdefault(id(code), lambda frame: self.start(code))

    def before_each(self, code: CodeType, watcher: Callable[[FrameType], None]) -> bool:
        """False if no hook is free."""
        self._watchers[id(code)] = watcher
        return self._listen()

    def start(self, code: CodeType) -> None:
        self._ran.add(id(code))
        self._watchers.pop(id(code), None)
        for action in self._waiting.pop(id(code), ()):
            action()

    def _listen(self) -> bool:
        if self._hook is None and not self._is_over:
            watchers = self._watchers

            def hook(frame: FrameType, event: str, arg: Any) -> None:
                if id(frame.f_code) in watchers and event == "call":
                    watchers[id(frame.f_code)](frame)

            if free := next((pair for pair in _HOOKS if pair[0]() is None), None):
                self._hook = hook, free[0], free[1]
                free[1](hook)
        return self._hook is not None

    def stop(self) -> bool:
        """False if calls may have gone unheard, as when a debugger took the hook."""
        installed, self._hook, self._is_over = self._hook, None, True
        is_whole = installed is None or installed[1]() is installed[0]
        if installed is not None and is_whole:
            installed[2](None)
        self._waiting.clear()
        self._watchers.clear()
        return is_whole
