"""The plans and kernels of one graph with run-time sizes, and the choice among them for each call."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from parigrad.backends.base import Backend
from parigrad.backends.executable import SizedExecutable
from parigrad.compiler.plan import Plan, Recorded, Step, kernels_of, plan_bytes
from parigrad.core.cache import LruCache
from parigrad.core.errors import Error
from parigrad.core.heap import collector_paused
from parigrad.core.sizes import Assumptions, Conditions, Values, has_sizes
from parigrad.ir.specs import Spec
from parigrad.runtime import stored_executables
from parigrad.runtime.binding import BoundExecutable, SizedPlan
from parigrad.runtime.loaded_executable import LoadedExecutable

MAX_VARIANTS = 16  # Of a graph's plans, of one spec's kernels, and of the plans that are loaded with their kernels.
_MAX_FAILURES = 3  # Plans that failed, or that hold for one size alone.
_MAX_BINDINGS = 16
_MAX_SPECS = 4096
_FIRST_PATIENCE = 4
_PERIOD, _HOT_CALLS = 1024, 96

# Equal specs in other graphs then need no IR to find their kernels.
_known_variants: LruCache[Hashable, list[Spec]] = LruCache(_MAX_SPECS)
# The tests set it, to hear why a graph could not be planned with run-time sizes.
on_failure: Callable[[Exception], None] | None = None


class SizedGraph:
    """Whoever calls it holds the runtime's lock, and has no `Assumptions` open."""

    def __init__(self, recorded: Recorded, backend: Backend) -> None:
        self.recorded, self._backend = recorded, backend
        self._slot = stored_executables.slot_for(recorded, backend) if backend.takes_sizes else None
        self.executable = (self._slot and stored_executables.recall_sized(self._slot)) or SizedExecutable()
        self._loaded: list[SizedPlan] = []
        self._bound: dict[Values, LoadedExecutable] = {}
        self._failures, self._stores = 0 if backend.takes_sizes else MAX_VARIANTS, 0
        self.nbytes = 0  # Roughly what it holds.

    def at(self, values: Values) -> LoadedExecutable | None:
        """`None` if these sizes need a fixed plan, which `graph_at` gives the graph for.

        That is so if a pass needs the very value of a size. So it is if one fails: the fixed plan then succeeds, or
        raises an error that names plain numbers.
        """
        if (bound := self._bound.get(values)) is not None:
            return bound
        for place, sized in enumerate(self._loaded):
            if (numbers := sized.evaluate(values)) is not None:
                if place:
                    self._loaded.insert(0, self._loaded.pop(place))
                break
        else:
            if (new := self._load(values)) is None:
                return None
            sized, numbers = new, new.evaluate(values)
        if len(self._bound) == _MAX_BINDINGS:
            del self._bound[next(iter(self._bound))]
        bound = self._bound[values] = BoundExecutable(sized, values, numbers)
        return bound

    @collector_paused
    def _load(self, values: Values) -> SizedPlan | None:
        executable, assumptions = self.executable, Assumptions(values)
        found = next((pair for pair in executable.plans if pair[0].hold(values)), None)
        if self._failures >= (_MAX_FAILURES if found is None else MAX_VARIANTS):
            return None
        before = len(executable.plans), len(executable.kernels)
        try:
            conditions, plan = found or self._plan(values)
            assumptions.require(*conditions)
            plan = dataclasses.replace(plan, steps=self._with_kernels(plan.steps, assumptions), recorded=self.recorded)
            sized = SizedPlan(plan, self._backend, executable.kernels, assumptions)
        except (ArithmeticError, AssertionError, Error, TypeError) as error:
            if on_failure is not None:
                on_failure(error)
            self._failures += 1
            return None
        self._loaded = [sized, *self._loaded[: MAX_VARIANTS - 1]]
        kernels = len({step.spec for each in self._loaded for step in kernels_of(each.plan.steps)})
        self.nbytes = plan_bytes(plan) * len(self._loaded) + kernels * self._backend.kernel_bytes
        if before != (len(executable.plans), len(executable.kernels)) and self._stores < MAX_VARIANTS:
            self._stores += 1
            if self._slot is not None:
                stored_executables.store_sized(self._slot, executable)
        if len(executable.kernels) > MAX_VARIANTS * kernels:  # Some kernel is made anew for each size.
            executable.kernels.clear()
        return sized

    def _plan(self, values: Values) -> tuple[Conditions, Plan]:
        from parigrad.compiler.lower import lower  # Only now, since a warm start needs none of the passes.
        from parigrad.compiler.verifier import MalformedError, verify_graph

        (graph, updates, target), probe = self.recorded, Assumptions(values, ignores_chance=True)
        try:
            with probe.active():
                verify_graph(graph)
        except MalformedError:  # Its types fit only by an equation that the trace has guarded.
            probe.ignores_chance = False
        with (assumptions := Assumptions(values, ignores_chance=probe.ignores_chance)).active():
            plan = dataclasses.replace(lower(graph, target, updates), recorded=None)
        conditions, plans = assumptions.conditions, self.executable.plans
        self._failures += bool(conditions.pinned())
        plans[:] = [(conditions, plan), *plans[: MAX_VARIANTS - 1]]
        return conditions, plan

    def _with_kernels(self, steps: Sequence[Step], assumptions: Assumptions) -> tuple[Step, ...]:
        chosen = []
        for step in steps:
            if step.body:
                step = step._replace(body=self._with_kernels(step.body, assumptions))
            elif not step.on_host and self._backend.library_of(step) is None and has_sizes(step.spec):
                step = step._replace(spec=self._variant(step.spec, assumptions.values))
                assert step.spec.assumed is not None
                assumptions.require(*step.spec.assumed.conditions)
            chosen.append(step)
        return tuple(chosen)

    def _variant(self, spec: Spec, values: Values) -> Spec:
        target, own = self._backend.target, self.executable.variants.setdefault(spec, [])
        shared = _known_variants.get((spec, target)) or _known_variants.put((spec, target), [], 1)
        variant = next((x for x in (*own, *shared) if x.assumed and x.assumed.conditions.hold(values)), None)
        if variant is None:
            from parigrad.library.impl import with_assumptions

            variant = with_assumptions(spec, target, values)
        for variants in (own, shared):
            if variant not in variants:
                variants[:] = [variant, *variants[: MAX_VARIANTS - 1]]
        return variant


class Heat:
    """Says when sizes recur so much that they deserve fixed kernels, which are somewhat faster.

    That is after some calls in a row, or if they make up a good share of many. The row must be twice as long each
    time, so that data which is sorted by length cannot keep the compiler busy.
    """

    __slots__ = ("_last", "_run", "_patience", "_calls", "_counts")

    def __init__(self) -> None:
        self._last: Hashable = None
        self._run, self._patience, self._calls = 0, _FIRST_PATIENCE, 0
        self._counts: dict[Hashable, int] = {}

    def is_hot(self, sizes: Hashable) -> bool:
        """Counts one call that runs on general kernels."""
        self._run, self._last = self._run + 1 if sizes == self._last else 1, sizes
        self._calls += 1
        if self._calls % _PERIOD == 0:
            self._counts = {}
        self._counts[sizes] = count = self._counts.get(sizes, 0) + 1
        if self._run >= self._patience:
            self._run, self._patience = 0, 2 * self._patience
            return True
        return count >= _HOT_CALLS
