"""`compile`: finds a call's signature, and replays a cached trace or makes a new one."""

import copy
import functools
import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.core.devices import Device
from parigrad.core.errors import DTypeError, TraceError
from parigrad.core.modes import modes, user_source
from parigrad.core.trees import Stateful, unflatten
from parigrad.runtime.lock import lock
from parigrad.tracing.arguments import CallArguments, TracedArguments, call_of, pass_on_writes
from parigrad.tracing.cache_miss import NeedsOriginals, load_sized, trace_and_run, trace_only
from parigrad.tracing.calls import run_first_match
from parigrad.tracing.fast_path.source import MISS
from parigrad.tracing.fast_path.table import FastCalls
from parigrad.tracing.history import CallHistory
from parigrad.tracing.replay import OnLaunch, Replay
from parigrad.tracing.trace_cache import TraceCache

_WARNING_PLANS = 8
_type_of = operator.attrgetter("_node.shape", "_node.dtype", "_node.device")


def _key_of(leaf: Any) -> Any:
    """Guards check the rest."""
    if isinstance(leaf, Array):
        return _type_of(leaf)
    return id(leaf._identity()) if isinstance(leaf, Stateful) else leaf if type(leaf) in (bool, str) else type(leaf)


def _general_key_of(leaf: Any) -> Any:
    """The same for arrays of any sizes."""
    return (len((node := leaf._node).shape), node.dtype, node.device) if isinstance(leaf, Array) else _key_of(leaf)


def _signature(call: CallArguments) -> Hashable:
    return call.tree, tuple(map(_key_of, call.values[1:])), modes.signature()


def _general_signature(call: CallArguments) -> Hashable:
    return call.tree, tuple(map(_general_key_of, call.values[1:])), modes.signature(), "general"


class Compiled(Stateful):
    """A function whose traces are replayed for as long as that gives what the function itself would."""

    def __init__(self, f: Callable[..., Any], is_atomic: bool = False, dynamic: bool | None = None) -> None:
        """If it `is_atomic`, a call that raises changes no array, even where its Python state cannot be put back."""
        functools.update_wrapper(self, f, updated=())
        self._function, self._is_atomic, self._dynamic = f, is_atomic, dynamic
        self._cache, self._fast = TraceCache(), FastCalls()
        self._plans, self._converts = 0, True
        self._last_planned: dict[str, Any] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        memo[id(self)] = made = Compiled.__new__(Compiled)
        Compiled.__init__(made, copy.deepcopy(self._function, memo), dynamic=self._dynamic)
        return made

    def __reduce__(self) -> str | tuple[Any, ...]:
        """One that took its function's name, as a decorator, is pickled by that name."""
        try:
            if operator.attrgetter(name := vars(self)["__qualname__"])(sys.modules[self.__module__]) is self:
                return name
        except (AttributeError, KeyError):
            pass
        return Compiled, (self._function, False, self._dynamic)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for fast_call in self._fast.by_arguments:
            if (result := fast_call(args, kwargs)) is not MISS:
                return result
        return self.call(args, kwargs)

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: Callable[[], Device | None] | None = None,
        on_launch: OnLaunch | None = None,
    ) -> Any:
        """With `device`, which finds where they go, other libraries' arrays are only read: writes stay in copies."""
        call = call_of(self._function, args, kwargs, device, self._converts)
        if active.scope is not None:  # Inside another transform, the ops join its graph.
            shown = TracedArguments(call)
            try:
                result = self._function(*shown.args, **shown.kwargs)
            finally:
                shown.pass_on_changes()
            if on_launch is not None:
                on_launch(result, None)
            return result
        for fast_call in self._fast.by_call:
            if (result := fast_call(call, device, on_launch)) is not MISS:
                return result
        signature = _signature(call)
        latest, variants = self._cache.latest
        if signature != latest:
            self._cache.latest = _, variants = signature, self._cache.variants.get(signature) or []
        match = run_first_match(variants, call.values, on_launch)
        if match is None and self._cache.sized:
            for fast_call in self._fast.by_sizes:
                if (result := fast_call(call, device, on_launch)) is not MISS:
                    return result
            match = run_first_match(self._cache.variants.get(_general_signature(call)) or [], call.values, on_launch)
        if match is not None:
            result, replay = match[0], match[1].replay
        else:
            try:
                result, replay = self._trace(call, signature, on_launch)
            except NeedsOriginals as need:
                return self._call_with_originals(call, need.args[0], on_launch)
        if replay.written_arguments and device is None:
            pass_on_writes(call, replay.written_arguments)
        if replay.is_split:
            return result
        if match is not None and (not replay.is_general or match[1].guards.sizes is not None):
            self._fast.note_replay(match[1], call, is_plain=device is None and on_launch is None)
        elif match is not None and match[1].history.heat.is_hot(id(replay)):
            replay.fix_plan()
        return result

    def _call_with_originals(self, call: CallArguments, error: TraceError, on_launch: OnLaunch | None) -> Any:
        """From now on other libraries' arrays stay as they are, and count as Python state."""
        self._converts = False
        try:
            return self.call(call.args, call.kwargs, on_launch=on_launch)
        except Exception:
            self._converts = True
            raise error from None

    def general_call(self, args: tuple[Any, ...]) -> tuple[Replay, list[Array]] | None:
        """If this call would run a plan with run-time sizes, its replay and its lifted arrays. Nothing runs.

        The replay is ready for these sizes for as long as the caller holds the lock.
        """
        call = call_of(self._function, args, {}, converts=self._converts)
        if (found := self._resolved(call)) is None:
            variant = trace_only(call, self._kept_history(call))
            if variant is not None and variant.guards.sizes is not None and not variant.replay.is_split:
                load_sized(variant, self._cache, lambda: None)
                with lock:
                    self._cache.put_variant(_general_signature(call), variant)
                found = self._resolved(call)
        return found if found is not None and found[0].is_general and not found[0].is_split else None

    def _resolved(self, call: CallArguments) -> tuple[Replay, list[Array]] | None:
        lists = [self._cache.variants.get(x) or [] for x in (_signature(call), _general_signature(call))]
        with lock:
            for variant in lists[0] + lists[1]:
                if (arrays := variant.guards.resolve(call.values, counts=False)) is not None:
                    return variant.replay, arrays
        return None

    def size_notes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """On the sizes that have changed in calls like this one."""
        if self._dynamic is False:
            return ["run-time sizes: none, since dynamic=False"]
        history = self.history_of(call_of(self._function, args, kwargs))
        return [] if history is None else history.size_notes

    def _kept_history(self, call: CallArguments) -> CallHistory:
        history = self.history_of(call) or CallHistory(self._dynamic)
        with lock:
            self._cache.put_history(self._history_key(call), history)
        return history

    def history_of(self, call: CallArguments) -> CallHistory | None:
        return self._cache.histories.get(self._history_key(call))

    def _trace(self, call: CallArguments, signature: Hashable, on_launch: OnLaunch | None) -> tuple[Any, Replay]:
        history = self._kept_history(call)
        on_new_plan = functools.partial(self._note_plan, call, history)
        try:
            return trace_and_run(
                call, signature, self._cache, history, on_new_plan, on_launch, self._is_atomic, _general_signature(call)
            )
        finally:
            self._fast.withdraw(self._cache.variants.values())

    def _note_plan(self, call: CallArguments, history: CallHistory) -> None:
        if history.wants_fixed and self._dynamic is not False:  # Such plans are few, and pay for themselves.
            return
        args, kwargs = unflatten(call.tree, [[_key_of(leaf)] for leaf in call.values[1:]])
        try:
            named = inspect.signature(self._function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            named = {f"#{number}": key for number, key in enumerate(args)} | kwargs
        previous, self._last_planned, self._plans = self._last_planned, named, self._plans + 1
        if self._plans == _WARNING_PLANS:
            changed = [f"argument '{name}'" for name, key in named.items() if previous.get(name) != key]
            cause = ", ".join(changed or history.changed[:3]) or "some state that it reads"
            obstacles = [note for note in history.size_notes if not note.startswith("run-time sizes")]
            cure = (
                f"{obstacles[0]}. Use array operations or pg.scan there."
                if obstacles
                else "pg.explain(f, *args) says more."
            )
            name, (file, line) = getattr(self._function, "__name__", "a function"), user_source()
            message = f"{name} was compiled {_WARNING_PLANS} times, because {cause} keeps changing. {cure}"
            warnings.warn_explicit(message, UserWarning, file, line)

    def _history_key(self, call: CallArguments) -> Hashable:
        """Coarser than the signature, so that a list which grows among the arguments keeps its history."""
        return frozenset(
            map(_key_of if self._dynamic is False else _general_key_of, call.values[1:])
        ), modes.signature()


def compile(f: Callable[..., Any], *, dynamic: bool | None = None) -> Callable[..., Any]:
    """Makes `f` one fused plan for each signature. Each call gives what `f` would, and changes what `f` would.

    The Python code runs again only when state that it read has changed, or if it changes Python state itself. A size
    that is seen to change becomes a run-time size, so that new ones compile nothing. With `dynamic=True` the
    arguments' sizes are such from the first call, and with `dynamic=False` each size has a plan of its own.
    """
    if not callable(f):
        raise DTypeError(f"compile needs a function, not a {type(f).__name__}.")
    if dynamic is not None and type(dynamic) is not bool:
        raise DTypeError(f"compile: dynamic must be True, False or None, not {dynamic!r}.")
    return Compiled(f, dynamic=dynamic)
