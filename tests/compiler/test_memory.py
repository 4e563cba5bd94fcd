"""Memory planning, against a run that notes which array each byte holds."""

import random

import numpy as np
import pytest
from planning import plan_of
from random_launches import array, launch, random_launches

import parigrad as pg
from parigrad.compiler.passes.horizontal_fusion import fuse_horizontally
from parigrad.compiler.passes.memory import blocked_updates, place
from parigrad.compiler.plan import ALIGNMENT, ARENA, Address


def padded(stored):
    return -(-stored.type.nbytes // ALIGNMENT) * ALIGNMENT


def is_read_intact(steps, addresses, arena_bytes, inputs):
    """The launches of a step may run in any order, and each may write before it has read all that it reads."""
    slots = {addresses[x].slot: np.zeros(x.type.nbytes, int) for x in addresses} | {ARENA: np.zeros(arena_bytes, int)}
    tags = {stored: tag for tag, stored in enumerate(addresses, 1)}

    def memory(stored):
        slot, offset = addresses[stored]
        assert offset % ALIGNMENT == 0 and offset + stored.type.nbytes <= len(slots[slot])
        return slots[slot][offset : offset + stored.type.nbytes]

    for stored in inputs:
        memory(stored)[:] = tags[stored]
    for step in steps:
        if not all((memory(x) == tags[x]).all() for each in step for x in each.inputs):
            return False
        written = [x for each in step for x in each.outputs]
        for stored in written:
            memory(stored)[:] = tags[stored]
        if not all((memory(x) == tags[x]).all() for x in written):
            return False
        for each in step:
            for x in each.inputs:
                in_step = [y for y in each.outputs if (addresses[y], y.type) == (addresses[x], x.type)]
                if not (memory(x) == tags[x]).all() and not (x in each.replaceable and in_step):
                    return False
    return True


def most_live_bytes(steps, inputs):
    made = {x: n for n, step in enumerate(steps) for each in step for x in each.outputs}
    last = made | {x: n for n, step in enumerate(steps) for each in step for x in each.inputs if x not in inputs}
    return max(sum(padded(x) for x in made if made[x] <= n <= last[x]) for n in range(len(steps)))


def placed(steps, inputs, side_by_side=False):
    return place(steps, {stored: Address(slot) for slot, stored in enumerate(inputs)}, side_by_side)


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_no_array_is_overwritten_while_it_is_needed(seed, side_by_side):
    inputs, launches = random_launches(random.Random(seed), 80)
    steps = fuse_horizontally(launches, {})
    addresses, arena_bytes = placed(steps, inputs, side_by_side)
    assert is_read_intact(steps, addresses, arena_bytes, inputs)
    assert [x for x, address in addresses.items() if address.slot != ARENA] == inputs


def test_the_arena_is_near_the_most_that_is_live():
    ratios = []
    for seed in range(40):
        inputs, launches = random_launches(random.Random(seed), 80)
        steps = [[x._replace(replaceable=[])] for x in launches]
        ratios.append(placed(steps, inputs)[1] / most_live_bytes(steps, inputs))
    assert min(ratios) >= 1 and np.mean(ratios) < 1.15 and max(ratios) < 1.5


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1), (1, 0, 2)])
def test_free_neighbours_join_to_hold_a_larger_array(order):
    source, parts, last, sinks = array(64), [array(64) for _ in range(3)], array(64), [array(1) for _ in range(4)]
    steps = [[launch([source], [*parts, last])], *([launch([parts[n]], [sinks[n]])] for n in order)]
    steps += [[launch([source], [large := array(192)])], [launch([large, last], [sinks[3]])]]
    assert placed(steps, [source, *sinks])[1] == 4 * 256


def test_a_chain_of_maps_works_in_one_place():
    source, *rest = [array(1024) for _ in range(10)]
    steps = [[launch([a], [b], [a])] for a, b in zip([source, *rest], rest, strict=False)]
    assert placed(steps, [source])[1] == 4096
    assert placed([[step[0]._replace(replaceable=[])] for step in steps], [source])[1] == 2 * 4096


def test_an_input_is_not_overwritten_by_wider_or_fewer_elements():
    source, narrow, wide = array(64), array(256, pg.float16), array(128)
    addresses, _ = placed([[launch([source], [narrow])], [launch([narrow], [wide], [narrow])]], [source])
    assert addresses[narrow] != addresses[wide]


@pytest.mark.parametrize("seed", range(10))
def test_an_update_is_blocked_exactly_when_writing_it_in_place_would_spoil_a_read(seed):
    generator, outcomes = random.Random(seed), set()
    inputs, launches = random_launches(generator, 14, sizes=(64,))
    steps = fuse_horizontally(launches, {})
    made = [x for each in launches for x in each.outputs]
    for old, new in [(old, new) for old in inputs for new in made if old.type == new.type]:
        addresses = {stored: Address(slot) for slot, stored in enumerate([*inputs, *made])}
        is_safe = is_read_intact(steps, addresses | {new: addresses[old]}, 0, inputs)
        assert blocked_updates(steps, {new: old}) == (set() if is_safe else {new})
        outcomes.add(is_safe)
    assert False in outcomes


def test_state_is_written_in_place_unless_it_is_read_out_of_step(on_cpu):
    def decay(x):
        x *= 0.5

    def transpose(x):
        x[...] = x.T * 0.5

    pg.eval(x := pg.ones((32, 32)))
    assert [(len(plan.steps), plan.arena_bytes) for plan in (plan_of(decay, x), plan_of(transpose, x))] == [
        (1, 0),
        (2, x.nbytes),
    ]
