"""The rules of launches: their order, their arguments, and where their arrays lie."""

import bisect
import math
from collections import defaultdict

from parigrad.compiler.passes.describe import Launch, Stored
from parigrad.compiler.pipeline import Draft
from parigrad.compiler.plan import ALIGNMENT, ARENA, Address
from parigrad.compiler.verifier.base import require
from parigrad.ir.specs import Call, Fused
from parigrad.library.collective.op import AWAIT, COLLECTIVE
from parigrad.library.lowered import stays_inside
from parigrad.ops.sources import PLACEHOLDER


def _is_collective(launch: Launch) -> bool:
    """Its results may be its operands, which it has not finished with until it is awaited."""
    return isinstance(launch.spec, Call) and launch.spec.op in (COLLECTIVE.name, AWAIT)


def verify_steps(draft: Draft) -> None:
    made = set(draft.inputs)
    for step in draft.steps or ():
        for launch in step:
            require(launch.spec == step[0].spec, launch.outputs[0].node, "is in a step of another kernel")
            for stored in launch.inputs:
                require(stored in made or not stored.type.nbytes, stored.node, "is read before a step has made it")
            _verify_arguments(launch)
        for launch in step:
            for stored in launch.outputs:
                require(stored not in made or _is_collective(launch), stored.node, "is made twice")
                made.add(stored)
    for stored in draft.outputs:
        require(stored in made or not stored.type.nbytes, stored.node, "is an output that no step makes")


def _verify_arguments(launch: Launch) -> None:
    spec, inputs = launch.spec, launch.inputs
    operands, fused = ((), spec) if isinstance(spec, Fused) else (spec.operands, spec.epilogue)
    for stored, (layout, dtype) in zip(inputs, operands, strict=False):
        fits = dtype is stored.type.dtype and stays_inside(layout, math.prod(stored.type.shape))
        require(fits, stored.node, "is read beyond its end, or in another dtype")
    if fused is None:
        return
    node = launch.outputs[0].node
    for number, term in enumerate(fused.terms):
        require(all(0 <= arg < number for arg in term.args), node, "has a kernel whose terms are out of order")
        if term.op == "view":
            require(stays_inside(term.attr, fused.terms[term.args[0]].size), node, "has a view beyond its base")
        elif term.op in ("load", "element"):
            stored, skipped = inputs[place := len(operands) + term.attr], launch.offsets[place] if launch.offsets else 0
            end = skipped + (term.size if term.op == "load" else 1) * term.dtype.itemsize
            fits = term.dtype is stored.type.dtype and 0 <= skipped <= end <= stored.type.nbytes
            require(fits, stored.node, "is read beyond its end, or in another dtype")
    types = [(fused.terms[number].size, fused.terms[number].dtype) for number in fused.outputs]
    require(
        types == [(math.prod(x.type.shape), x.type.dtype) for x in launch.outputs], node, "is written in another type"
    )


def _delivered(draft: Draft, addresses: dict[Stored, Address]) -> list[Stored]:
    """What the caller finds in its buffers afterwards: inputs that are kept, results, and new state or its copy."""
    inputs, outputs = draft.inputs, draft.outputs
    copies = {x.inputs[0]: x.outputs[0] for x in draft.launches if x.outputs[0].node.op is PLACEHOLDER}
    fresh = [stored for number, stored in enumerate(outputs) if number not in draft.updates]
    slots = dict(enumerate([*inputs, *fresh]))
    slots |= {old: copies.get(outputs[new], outputs[new]) for new, old in draft.updates.items()}
    for slot, stored in [*enumerate(inputs), *slots.items()]:
        require(addresses[stored] == Address(slot), stored.node, "is not in the buffer that the caller gives for it")
    return list(slots.values())


def _may_overwrite(old: Stored, new: Stored, launch: Launch, step: list[Launch]) -> bool:
    same_elements = old.type.nbytes == new.type.nbytes and old.type.dtype.itemsize == new.type.dtype.itemsize
    return old in launch.replaceable and same_elements and sum(old in other.inputs for other in step) == 1


def verify_addresses(draft: Draft) -> None:
    """No two arrays overlap while both are needed, unless a kernel overwrites each element as it reads it."""
    steps, addresses = draft.steps or [], draft.addresses or {}
    last_read = {stored: position for position, step in enumerate(steps) for x in step for stored in x.inputs}
    delivered = _delivered(draft, addresses)
    last_read |= dict.fromkeys(delivered, len(steps))
    capacity = {ARENA: draft.arena_bytes} | {addresses[stored].slot: stored.type.nbytes for stored in delivered}
    held: dict[int, list[Stored]] = defaultdict(list)  # For each slot, by offset.
    for stored in draft.inputs:
        held[addresses[stored].slot].append(stored)
    for position, step in enumerate(steps):
        for launch, new in ((x, stored) for x in step for stored in x.outputs if stored.type.nbytes):
            (slot, start), end = addresses[new], addresses[new].offset + new.type.nbytes
            require(start % ALIGNMENT == 0 and 0 <= start < end <= capacity[slot], new.node, "lies outside its buffer")
            first = bisect.bisect_right(held[slot], start, key=lambda x: addresses[x].offset + x.type.nbytes)
            covered = slice(first, bisect.bisect_left(held[slot], end, first, key=lambda x: addresses[x].offset))
            for old in held[slot][covered]:
                if old != new and last_read.get(old, -1) >= position:
                    is_in_place = last_read[old] == position and addresses[old] == addresses[new]
                    is_in_place = is_in_place and _may_overwrite(old, new, launch, step)
                    require(is_in_place, new.node, f"is written over {old.node!r}, which is still needed")
            held[slot][covered] = [new]
            last_read.setdefault(new, position)
