"""The fast calls of one compiled function, and when to generate one."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from parigrad.backends import loaded_backends
from parigrad.runtime.loaded_executable import watchers
from parigrad.runtime.lock import lock
from parigrad.tracing.arguments import CallArguments
from parigrad.tracing.history import Variant

# Generating a call takes as long as some tens of general ones, and about as long again for every few guards.
MIN_REPLAYS, _GUARDS_PER_REPLAY = 8, 4
_REPLAYS_BEFORE_LLVM = 200  # Pinning arrays needs it, and it takes a tenth of a second to load.
_MAX_WAIT, _ENOUGH_HITS = 4096, 128
_MAX_CALLS = 8  # They are tried in turn.


class FastCall:
    """A variant's generated function, if it has one, and what decides when it gets another."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.function: Callable[..., Any] | None = None
        self.takes_arguments = False  # As the caller gave them, and not as `CallArguments`.
        self.hits = [0]
        self.replays = 0  # On the general path, since the last attempt to generate it.
        self.wait = self.first_wait = MIN_REPLAYS + len(variant.guards.volatile) // _GUARDS_PER_REPLAY
        if _has_many_arrays(variant) and not any(backend.runs_on_host for backend in loaded_backends()):
            self.wait += _REPLAYS_BEFORE_LLVM
        self.nodes: dict[int, weakref.ref[Any]] = {}  # Those of the fixed arrays, one call before that attempt.
        self._hits_seen = -1

    def was_used(self) -> bool:
        """Since this was last asked."""
        seen, self._hits_seen = self._hits_seen, self.hits[0]
        return seen != self.hits[0]


def _has_many_arrays(variant: Variant) -> bool:
    """A few cost less to check one by one than to pin."""
    return len(variant.guards.fixed_ids) > 2


class FastCalls:
    """Each of `by_arguments` takes `(args, kwargs)`, and each of the others takes `(call, device, on_launch)`.

    Those `by_sizes` have run-time sizes, and are for calls that no variant with fixed sizes fits.
    """

    def __init__(self) -> None:
        self.by_arguments: tuple[Callable[..., Any], ...] = ()
        self.by_call: tuple[Callable[..., Any], ...] = ()
        self.by_sizes: tuple[Callable[..., Any], ...] = ()
        self._calls: dict[int, FastCall] = {}  # By the identity of a variant's replay.
        self._offered: list[FastCall] = []

    def note_replay(self, variant: Variant, call: CallArguments, is_plain: bool) -> None:
        """Hears of a call that took the general path. It `is_plain` if it came with nothing but its arguments."""
        if (fast := self._calls.get(id(variant.replay))) is None:
            fast = self._calls[id(variant.replay)] = FastCall(variant)
        if fast.function is not None and fast not in self._offered and len(self._offered) < _MAX_CALLS:
            with lock:
                self._offer([*self._offered, fast])
        elif not watchers:
            fast.replays += 1
            if fast.replays >= fast.wait - 1:
                with lock:
                    self._generate(fast, call, is_plain)

    def _generate(self, fast: FastCall, call: CallArguments, is_plain: bool) -> None:
        """One that keeps missing is made anew, since a pinned array has changed. That happens ever less often."""
        from parigrad.tracing.fast_path.generate import fixed_nodes, generate

        if fast.replays < fast.wait:
            fast.nodes = fixed_nodes(fast.variant) if _has_many_arrays(fast.variant) else {}
            return
        has_paid = fast.hits[0] >= _ENOUGH_HITS
        fast.wait = fast.first_wait if has_paid else min(2 * fast.wait, _MAX_WAIT)
        fast.replays = fast.hits[0] = 0
        others = [each for each in self._offered if each is not fast]
        if len(others) == _MAX_CALLS:
            others = [each for each in others if each.was_used()]
        if len(others) < _MAX_CALLS and (made := generate(fast.variant, call, is_plain, fast.nodes, fast.hits)):
            fast.function, fast.takes_arguments = made
            self._offer([*others, fast])
        fast.nodes = {}

    def _offer(self, calls: list[FastCall]) -> None:
        self._offered = calls
        self.by_arguments = tuple([x.function for x in calls if x.function and x.takes_arguments])
        others = [(x.function, x.variant.guards.sizes) for x in calls if x.function and not x.takes_arguments]
        self.by_call = tuple([function for function, sizes in others if sizes is None])
        self.by_sizes = tuple([function for function, sizes in others if sizes is not None])

    def withdraw(self, kept: Iterable[list[Variant]]) -> None:
        """After a trace. Each variant that is `kept` then takes the general path once, which marks it as in use."""
        if self._calls:
            with lock:
                keys = [id(variant.replay) for variants in kept for variant in variants]
                self._calls = {key: self._calls[key] for key in keys if key in self._calls}
                self._offer([])
