"""The passes from a recorded graph to placed launches, by name and in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from parigrad.compiler.passes.alignment import align_products
from parigrad.compiler.passes.bounds_checks import add_bounds_checks
from parigrad.compiler.passes.column_sums import split_column_sums
from parigrad.compiler.passes.complex import without_complex
from parigrad.compiler.passes.describe import Launch, Stored, copy_of, describe
from parigrad.compiler.passes.fuse import FusionGroup, fuse
from parigrad.compiler.passes.horizontal_fusion import fuse_horizontally
from parigrad.compiler.passes.legalize import legalize
from parigrad.compiler.passes.loop_pairs import pair_loops
from parigrad.compiler.passes.loops import prune_loops
from parigrad.compiler.passes.losses import join_losses
from parigrad.compiler.passes.memory import blocked_updates, place
from parigrad.compiler.passes.overlap import await_collectives, hoist_collectives
from parigrad.compiler.passes.rematerialize import rematerialize
from parigrad.compiler.passes.simplify import simplify
from parigrad.compiler.patterns import rewrite_patterns
from parigrad.compiler.patterns.folding import fold_numbers
from parigrad.compiler.plan import Address, BoundsCheck
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.library.attention.packed_qkv import join_attention_gradients
from parigrad.library.loop.lowering import Repeated
from parigrad.library.target import Target


class Draft(NamedTuple):
    """A plan in the making. Each pass replaces the graph, or fills in the next of the fields that follow it."""

    graph: ClosedGraph
    updates: Mapping[int, int]  # From the number of an output to that of the input, of the same type, that it replaces.
    target: Target
    bounds_checks: Sequence[BoundsCheck] = ()
    results: Sequence[ArrayType] = ()  # Of the outputs that update nothing, as the caller sees them.
    groups: list[FusionGroup] | None = None
    steps: list[list[Launch]] | None = None  # The launches of one step are independent, and share a kernel.
    addresses: dict[Stored, Address] | None = None
    arena_bytes: int = 0

    @property
    def inputs(self) -> list[Stored]:
        return [Stored(node) for node in self.graph.inputs]

    @property
    def outputs(self) -> list[Stored]:
        return [Stored.of(node) for node in self.graph.outputs]

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps or () for launch in step]

    @property
    def replaces(self) -> dict[Stored, Stored]:
        """From new state to the input that it succeeds."""
        inputs, outputs = self.graph
        return {Stored.of(outputs[new]): Stored(inputs[old]) for new, old in self.updates.items()}


class Pass(NamedTuple):
    name: str
    apply: Callable[[Draft], Draft]
    in_loops: bool = True  # Whether a loop's body goes through it too.


def _patterns(draft: Draft) -> Draft:
    graph = fold_numbers(rewrite_patterns(draft.graph))
    return draft if graph is draft.graph else draft._replace(graph=simplify(prune_loops(graph)))


def _bounds_checks(draft: Draft) -> Draft:
    graph, bounds_checks = add_bounds_checks(draft.graph, draft.updates)
    results = [node.type for number, node in enumerate(graph.outputs) if number not in draft.updates]
    return draft._replace(graph=graph, bounds_checks=bounds_checks, results=results)


def _describe(draft: Draft) -> Draft:
    assert draft.groups is not None
    return draft._replace(steps=[[x] for x in describe(draft.graph, draft.groups, draft.target)])


def _await(draft: Draft) -> Draft:
    return draft._replace(steps=[[x] for x in await_collectives(draft.launches, {*draft.inputs, *draft.outputs})])


def _memory(draft: Draft) -> Draft:
    assert draft.steps is not None
    replaces = draft.replaces
    blocked = blocked_updates(draft.steps, replaces)
    copies = [copy_of(stored) for stored in replaces if stored in blocked]
    replaces.update({copy.outputs[0]: replaces.pop(copy.inputs[0]) for copy in copies})
    steps = draft.steps + fuse_horizontally(copies, {})
    fresh = [stored for number, stored in enumerate(draft.outputs) if number not in draft.updates]
    fixed = {stored: Address(slot) for slot, stored in enumerate([*draft.inputs, *fresh])}
    fixed |= {new: fixed[old] for new, old in replaces.items()}
    addresses, arena_bytes = place(steps, fixed, draft.target.runs_side_by_side)
    return draft._replace(steps=steps, addresses=addresses, arena_bytes=arena_bytes)


PASSES = [
    Pass("loops", lambda x: x._replace(graph=prune_loops(x.graph))),
    Pass("simplify", lambda x: x._replace(graph=simplify(x.graph))),
    Pass("patterns", _patterns, in_loops=False),  # It goes into bodies itself, where it sees their operands.
    Pass("losses", lambda x: x._replace(graph=join_losses(x.graph, x.target)), in_loops=False),
    Pass("alignment", lambda x: x._replace(graph=align_products(x.graph, x.target))),
    Pass("overlap", lambda x: x._replace(graph=hoist_collectives(x.graph)), in_loops=False),
    Pass("bounds_checks", _bounds_checks, in_loops=False),  # A loop carries the report of its body.
    Pass("complex", lambda x: x._replace(graph=without_complex(x.graph))),
    Pass("legalize", lambda x: x._replace(graph=legalize(x.graph, x.target))),
    Pass("loop_pairs", lambda x: x._replace(graph=pair_loops(x.graph, x.target))),
    Pass("packed_qkv", lambda x: x._replace(graph=join_attention_gradients(x.graph, x.target))),
    Pass("column_sums", lambda x: x._replace(graph=split_column_sums(x.graph, x.target))),
    Pass("rematerialize", lambda x: x._replace(graph=rematerialize(x.graph))),
    Pass("fuse", lambda x: x._replace(groups=fuse(x.graph, x.target))),
    Pass("describe", _describe),
    Pass("await", _await),
    Pass("horizontal_fusion", lambda x: x._replace(steps=fuse_horizontally(x.launches, x.replaces))),
    Pass("memory", _memory),
]
UP_TO_PATTERNS = PASSES[: [each.name for each in PASSES].index("patterns") + 1]

# The tests put `verifier.run_verified` here.
run_pass: Callable[[Pass, Draft], Draft] | None = None


def run_passes(draft: Draft, passes: Sequence[Pass]) -> Draft:
    for each in passes:
        draft = each.apply(draft) if run_pass is None else run_pass(each, draft)
    return draft


def for_loops(passes: Sequence[Pass]) -> list[Pass]:
    return [each for each in passes if each.in_loops]


def body_draft(repeated: Repeated, target: Target) -> Draft:
    return Draft(repeated.graph, {number: number for number in range(repeated.carries)}, target)
