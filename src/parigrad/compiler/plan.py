"""The plan: which kernels run, in what order, and on which memory. It is plain data, and names no device."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from parigrad.core.dtypes import int64, limits
from parigrad.core.modes import Source
from parigrad.core.sizes import Values, at
from parigrad.core.sources import source_text
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Spec
from parigrad.library.target import Target

T = TypeVar("T")

ARENA = -1
ALIGNMENT = 256  # Of each array in the arena.
MAX_STEP_ARGUMENTS = 480  # Over all the sets of a step, since a CUDA launch takes 4 KiB of them.
ALL_VALID = limits(int64)[0]  # What a bounds check reports if no index is out of range.
_PLAN_BYTES, _NODE_BYTES, _ITEM_BYTES = 8192, 700, 200  # As measured with tracemalloc.


class Address(NamedTuple):
    slot: int  # Numbers the plan's inputs and then its outputs, or is `ARENA`.
    offset: int = 0


class Region(NamedTuple):
    address: Address
    nbytes: int


class Step(NamedTuple):
    """One kernel, run once for each set of arguments. The sets are independent of each other.

    A loop is a step too. It runs its `body` so many `times`, and has no kernel of its own. One that is
    `guarded` ends early once its last argument, an int32, is 0.
    """

    spec: Spec
    arguments: tuple[tuple[Region, ...], ...]
    input_count: int  # The rest of each set is written.
    ops: tuple[str, ...]
    source: Source
    on_host: bool
    body: tuple["Step", ...] = ()
    times: int = 1
    lines: tuple[tuple[Source, ...], ...] = ()  # For each set, where each fused term came from.
    guarded: bool = False
    # In a plan whose run-time sizes have been given values: the spec of the kernel that really runs, and those values.
    general: tuple[Spec, Values] | None = None

    @property
    def kernel_spec(self) -> Spec:
        return self.spec if self.general is None else self.general[0]

    @property
    def guard(self) -> Address | None:
        """Where a guarded loop keeps the word that says whether it goes on."""
        return self.arguments[0][-1].address if self.guarded else None

    def bound(self, sizes: T) -> T:
        """Numbers that come from its kernel, such as that of its programs, with their values."""
        return sizes if self.general is None else at(sizes, self.general[1])

    def rounds(self, read_guard: Callable[[Address], object]) -> Iterator[int]:
        """Yields before each round of a loop."""
        for number in range(self.times):
            if self.guard is not None and not read_guard(self.guard):
                return
            yield number


class BoundsCheck(NamedTuple):
    size: int
    wrap: bool
    source: Source


OTHER_RANKS = BoundsCheck(-1, False, ("", 0))


class Recorded(NamedTuple):
    """What a plan was made from. The checker compares the two."""

    graph: ClosedGraph
    updates: Mapping[int, int]  # From the number of an output to that of the input, of the same type, that it replaces.
    target: Target


@dataclasses.dataclass(frozen=True)
class Plan:
    """`outputs` omits updated state, which is written over its input.

    With `bounds_checks`, it ends with their report.
    """

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    updated: tuple[int, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    bounds_checks: tuple[BoundsCheck, ...]
    recorded: Recorded | None = dataclasses.field(default=None, compare=False, repr=False)


def step_at(step: Step, values: Values) -> Step:
    """With plain ints for its run-time sizes. It still runs the same kernel."""
    return step._replace(
        spec=at(step.spec._replace(assumed=None), values),
        arguments=at(step.arguments, values),
        body=tuple([step_at(inner, values) for inner in step.body]),
        times=at(step.times, values),
        general=None if step.spec.assumed is None else (step.spec, values),
    )


def plan_at(plan: Plan, values: Values) -> Plan:
    """Without the graph that it was made from."""
    types, checks = at((plan.inputs, plan.outputs), values), at(plan.bounds_checks, values)
    steps = tuple([step_at(step, values) for step in plan.steps])
    return Plan(*types, plan.updated, steps, at(plan.arena_bytes, values), checks)


def kernels_of(steps: Sequence[Step]) -> list[Step]:
    """A loop's body counts once."""
    return [kernel for step in steps for kernel in (kernels_of(step.body) if step.body else [step])]


def plan_bytes(plan: Plan) -> int:
    """Roughly what a plan holds on the host, with the structure by which a cache finds it. Kernels are not counted."""
    kernels = kernels_of(plan.steps)
    nodes = len(plan.recorded.graph.nodes()) if plan.recorded else 0
    terms = sum(len(lines) for step in kernels for lines in step.lines)
    arguments = sum(len(regions) for step in kernels for regions in step.arguments)
    return _PLAN_BYTES + nodes * _NODE_BYTES + (terms + arguments) * _ITEM_BYTES


def first_fault(bounds_checks: Sequence[BoundsCheck], report: Sequence[int]) -> str | None:
    for bounds_check, index in zip(bounds_checks, report, strict=True):
        if index == ALL_VALID:
            continue
        if bounds_check == OTHER_RANKS:
            return "an index is out of range on another rank, whose own error names the line."
        size, wrap, source = bounds_check
        return (
            f"index {index} is out of range for an axis of size {size}, at {source_text(source)}. "
            f"Use indices from {-size if wrap else 0} to {size - 1}."
        )
    return None
