"""`compile` and `capture`."""

import functools
import inspect
import operator
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.errors import DTypeError, StateError, TraceError
from parigrad.core.modes import modes
from parigrad.core.trees import flatten, unflatten
from parigrad.runtime.extract import remembered
from parigrad.runtime.queues import lock
from parigrad.transforms.keys import Key, value_key
from parigrad.transforms.pullbacks import CapturedPullbacks, Pullback
from parigrad.transforms.replay import Replay, as_leaves
from parigrad.transforms.trace import Trace

_MOST_SIGNATURES = 64
_MOST_TRACES_OF_A_SIGNATURE = 8
_WARNING_TRACES = 8
_type_of = operator.attrgetter("_node.shape", "_node.dtype", "_node.device")


def _run_one_of(replays: list[Replay], arguments: Sequence[Array]) -> tuple[Any] | None:
    if replays and replays[0].queue.in_flight:
        replays[0].queue.wait_for_turn()
    with lock:
        for replay in replays:
            if (arrays := replay.bindings.resolve(arguments)) is not None:
                try:
                    result, queue = replay.run(arrays), replay.queue
                except KeyboardInterrupt:  # It may have been put off until the work was launched.
                    replay.queue.stop()
                    raise
                break
        else:
            return None
    if queue.in_flight and queue.backend.runs_on_host:
        queue.drain()  # So that Ctrl-C meets the call that is running, with no others queued behind it.
    return (result,)


def _run_new(replay: Replay, replays: list[Replay], arguments: Sequence[Array]) -> Any:
    with lock:
        replays[:] = [replay, *replays[: _MOST_TRACES_OF_A_SIGNATURE - 1]]
    if (ran := _run_one_of([replay], arguments)) is None:
        raise StateError("another thread changed a module while a function that uses it was traced. Call it again.")
    return ran[0]


class Compiled:
    """A function that is traced once for each signature, and from then on replayed."""

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._function = f
        self._replays: OrderedDict[Hashable, list[Replay]] = OrderedDict()
        self._latest: tuple[Hashable, list[Replay]] = None, []  # Comparing a signature is quicker than finding it.
        self._traces = 0
        self._last_traced: Any = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.scope is not None:  # Inside another transform, the ops join its graph.
            if any(isinstance(leaf, np.ndarray) for leaf in flatten((args, kwargs))[0]):
                leaves, tree = as_leaves(args, kwargs)
                args, kwargs = unflatten(tree, leaves)
            return self._function(*args, **kwargs)
        leaves, tree = as_leaves(args, kwargs)
        keys: list[Key] = []
        arguments = []
        for leaf in leaves:
            if isinstance(leaf, Array):
                keys.append(_type_of(leaf))
                arguments.append(leaf)
            else:
                keys.append(value_key(leaf))
        signature = tree, tuple(keys), modes.signature()
        latest, replays = self._latest
        if len(arguments) < len(leaves) or signature != latest:  # Other leaves may need their hashes to be told apart.
            with lock:
                replays = remembered(self._replays, signature, list, _MOST_SIGNATURES)
                self._latest = signature if len(arguments) == len(leaves) else None, replays
        if (ran := _run_one_of(replays, arguments)) is not None:
            return ran[0]
        replay = Replay(self._function, leaves, tree)
        self._note_trace(unflatten(tree, [[key] for key in keys]))
        return _run_new(replay, replays, arguments)

    def _note_trace(self, signature: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        try:
            named = inspect.signature(self._function).bind(*signature[0], **signature[1]).arguments
        except (TypeError, ValueError):
            named = {f"#{number}": key for number, key in enumerate(signature[0])} | signature[1]
        previous, self._last_traced, self._traces = self._last_traced, named, self._traces + 1
        if self._traces == _WARNING_TRACES:
            changed = [f"'{name}'" for name, key in named.items() if previous.get(name) != key]
            cause = (
                f"argument {', '.join(changed)}" if changed else "an attribute of a module or optimizer that it uses"
            )
            name = getattr(self._function, "__name__", "a function")
            warnings.warn(
                f"{name} was compiled {_WARNING_TRACES} times, because {cause} keeps changing. "
                "Hold changing numbers in arrays, and pad changing shapes to a few sizes.",
                stacklevel=3,
            )


def compile(f: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `f` one fused plan for each signature. The state that it reaches is read, and changed, at each call.

    An argument that is a plain object counts by all its fields, so a change to any of them means a new trace. Arrays
    that `f` assigns last only on a module: those put on another object, or in a list or dict argument, do not.
    """
    if not callable(f):
        raise DTypeError(f"compile needs a function, not a {type(f).__name__}.")
    return Compiled(f)


class Capture:
    """The device work of one call. `result` is what the function returned."""

    def __init__(self, f: Callable[[], Any]) -> None:
        if not callable(f):
            raise DTypeError(f"capture needs a function, not a {type(f).__name__}. Wrap the work, as in lambda: f(x).")
        if active.scope is not None:
            raise TraceError("capture cannot run inside compile or grad. Call the function directly there.")
        self._function = f
        self._replays: list[Replay] = []
        self._pullbacks = CapturedPullbacks()
        self.result = self._run()

    def _traced(self) -> Any:
        result, trace = self._function(), active.tracer
        assert isinstance(trace, Trace)
        trace.after_each_call(self._pullbacks.keep([x for x in trace.made.values() if isinstance(x, Pullback)]), None)
        return result

    def _run(self) -> Any:
        if (ran := _run_one_of(self._replays, [])) is not None:
            return ran[0]
        return _run_new(Replay(self._traced, *as_leaves((), {}), keeps_escaped=True), self._replays, [])

    def replay(self) -> None:
        """Redoes the work on its inputs' present values, and refreshes the arrays in `result`."""
        (held, structure), (fresh, fresh_structure) = flatten(self.result), flatten(result := self._run())
        if structure != fresh_structure:
            self.result = result
            return
        for old, new in zip(held, fresh, strict=True):
            if isinstance(old, Array) and isinstance(new, Array):
                old._node = new._node


def capture(f: Callable[[], Any]) -> Capture:
    """Runs `f()` once, keeping its device work for `replay`."""
    return Capture(f)
