"""State that is in no variable, field or item: that of random generators, and of what cannot be looked into."""

import importlib
import logging
import os
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from parigrad.tracing.state.call_hook import CallHook
from parigrad.tracing.state.reads import Read, Reads
from parigrad.tracing.state.values import (
    check_for,
    is_native_function,
    is_standard_file,
    is_users_file,
    is_users_module,
)

_DYNAMIC_LOOKUPS = globals, locals, eval, exec, __import__, importlib.import_module
_WATCHED_MODULES = "random", "secrets", "numpy.random", "threading", "concurrent"
_ENTROPY = (
    random.Random.seed,
    random.SystemRandom.random,
    random.SystemRandom.getrandbits,
    random.SystemRandom.randbytes,
)
_THREADS = threading.Thread.start, ThreadPoolExecutor.submit


def generator_in(value: Any) -> Any:
    """What holds the state of one of Python's or NumPy's random generators, if the value is one."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value
    if (module := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(value, module.Generator):
        return value.bit_generator
    return value if isinstance(value, module.RandomState | module.BitGenerator | module.SeedSequence) else None


def _state_of(value: Any) -> bytes:
    return pickle.dumps(generator_in(value))


class _Generator(NamedTuple):
    name: str
    value: Any
    state: bytes
    read: Read | None  # A module's own generator has none.


class HiddenState:
    """`doubt` is told why no later call could be sure to do what this one does."""

    def __init__(self, reads: Reads, calls: CallHook, doubt: Callable[[str], None]) -> None:
        self._reads, self._calls, self._doubt = reads, calls, doubt
        self._generators: dict[int, _Generator] = {}

    def note_global_generators(self) -> None:
        for name in ("random", "numpy.random"):
            if name in sys.modules:
                value = sys.modules[name].random.__self__
                self._generators[id(value)] = _Generator(f"{name}'s own generator", value, _state_of(value), None)

    def meet(self, read: Read) -> None:
        """For any object that the function may reach."""
        value = read.value
        if generator_in(value) is not None and id(value) not in self._generators:
            self._generators[id(value)] = _Generator(read.name, value, _state_of(value), read)
        if isinstance(value, logging.Logger):
            self._reads.summary(read, "level", logging.Logger.getEffectiveLevel, check_for)
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        if isinstance(name, str) and name.startswith(_WATCHED_MODULES):
            self._listen()

    def note_use(self, name: str, value: Any) -> None:
        """For what the function's code names, and so may call."""
        if any(value is lookup for lookup in _DYNAMIC_LOOKUPS):
            self._doubt(f"it calls {name}, through which it may read any variable")
        elif isinstance(value, types.MethodDescriptorType) and is_users_module(value.__objclass__.__module__):
            self._doubt(f"it calls {name}, which may use state that cannot be seen")
        elif is_native_function(value) and value.__module__ is not None and is_users_module(value.__module__):
            self._doubt(f"it calls {name}, whose state cannot be seen")
        elif value is os.getenv:
            self._reads.constants(self._reads.root("environ", "os.environ", os.environ), 0, _environment)

    def _listen(self) -> None:
        def on_entropy(frame: types.FrameType) -> None:
            if frame.f_locals.get("a") is None and _is_users_call(frame):  # The seed, in `Random.seed`.
                self._doubt("it draws from the system's entropy, as a random generator with no seed does")

        def on_thread(frame: types.FrameType) -> None:
            if _is_users_call(frame):
                self._doubt("it hands work to another thread")

        for functions, watcher in ((_ENTROPY, on_entropy), (_THREADS, on_thread)):
            if not all(self._calls.before_each(function.__code__, watcher) for function in functions):
                self._doubt("a debugger and a profiler hold both of Python's hooks")

    def advanced_generators(self) -> list[str]:
        return [each.name for each in self._generators.values() if _state_of(each.value) != each.state]

    def rewind_generators(self) -> None:
        for each in self._generators.values():
            if (state := pickle.loads(each.state).__getstate__()) is not None:  # A seed sequence cannot go back.
                generator_in(each.value).__setstate__(state)

    def read_generators(self) -> None:
        """A function that sets a seed and then draws can end where its last call did, and yet has set the state."""
        for name, value, _, read in self._generators.values():
            self._reads.summary(read or self._reads.root(name, name, value), "state", _state_of, check_for)


def _environment(variables: Any) -> list[tuple[str, str]]:
    return list(variables.items())


def _is_users_call(frame: types.FrameType | None) -> bool:
    while frame is not None and is_standard_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and is_users_file(frame.f_code.co_filename)
