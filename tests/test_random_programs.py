"""Random programs give NumPy's bits however they are run."""

import numpy as np
import pytest
from random_programs import seeds
from random_programs.builder import wide
from random_programs.exact import FUSED, LARGE_SHAPES, TILED, NonFiniteProgram, Program

import parigrad as pg


def inputs_of(program):
    return [pg.asarray(program.values[place]) for place in program.inputs]


def assert_values(program, arrays, example=0):
    for place, array in arrays:
        actual, expected = np.asarray(array), program.examples[example][place]
        np.testing.assert_array_equal(wide(actual), wide(expected), f"v{place} of\n{program}", strict=True)
        assert actual.dtype == expected.dtype


def assert_matches_when_fused(program):
    values = program.run(inputs_of(program))
    outputs = [(place, values[place]) for place in program.outputs]
    del values  # Whatever is still held would be stored.
    pg.eval(outputs)
    assert_values(program, outputs)


@pytest.mark.parametrize("seed", seeds(0, 30))
def test_fused_program_matches_numpy(seed, device):
    assert_matches_when_fused(Program(seed, shapes_follow_data=True))


@pytest.mark.parametrize("seed", seeds(70_000, len(LARGE_SHAPES)))
def test_program_on_large_arrays_matches_numpy(seed, device):
    assert_matches_when_fused(Program(seed, moves=TILED, shape=LARGE_SHAPES[seed % len(LARGE_SHAPES)]))


@pytest.mark.parametrize("seed", seeds(60_000, 12))
def test_program_with_infinities_and_nan_matches_numpy(seed, device):
    assert_matches_when_fused(NonFiniteProgram(seed, shapes_follow_data=True))


@pytest.mark.parametrize("seed", seeds(10_000, 8))
def test_program_with_every_value_held_matches_numpy(seed, device):
    program = Program(seed, shapes_follow_data=True)
    values = program.run(inputs_of(program))
    pg.eval(values)
    assert_values(program, values.items())


@pytest.mark.parametrize("seed", seeds(20_000, 4))
def test_program_run_one_op_at_a_time_matches_numpy(seed, device):
    program = Program(seed, shapes_follow_data=True)
    assert_values(program, program.run(inputs_of(program), after_each=pg.eval).items())


@pytest.mark.parametrize("seed", seeds(30_000, 24))
def test_compiled_program_that_updates_its_inputs_matches_numpy(seed, device):
    program = Program(seed)

    @pg.compile
    def step(*state):
        values = program.run(state)
        for place, array in zip(program.inputs, state, strict=True):
            if place in program.updates:
                array[...] = values[program.updates[place]]
        return [values[place] for place in program.outputs]

    for _ in range(2):  # The second call finds what the first left in the arena.
        state = inputs_of(program)
        outputs = step(*state)
        assert_values(program, zip(program.outputs, outputs, strict=True))
        assert_values(program, zip([program.updates.get(place, place) for place in program.inputs], state, strict=True))


@pytest.mark.parametrize("seed", seeds(40_000, 4))
def test_program_evaluated_in_parts_matches_numpy(seed, device):
    def evaluate_some(value):
        if program.chance(0.3):
            pg.eval(value)

    program = Program(seed, moves=FUSED, most_elements=4000)
    values = program.run(inputs_of(program), after_each=evaluate_some)
    assert_values(program, [(place, values[place]) for place in (*program.outputs, *values)])


@pytest.mark.parametrize("seed", seeds(50_000, 12))
def test_program_under_vmap_matches_a_loop_in_numpy(seed, device):
    def outputs_of(*inputs):
        values = program.run(inputs)
        return [values[place] for place in program.outputs]

    program = Program(seed, examples=(3, 2, 3, 1)[seed % 4], most_elements=80_000)
    axes = {place: program.random.randint(0, program.values[place].ndim) for place in program.varied}
    stacks = {place: np.stack([values[place] for values in program.examples], axes[place]) for place in axes}
    inputs = [pg.asarray(stacks.get(place, program.values[place])) for place in program.inputs]
    batched = pg.vmap(outputs_of, in_axes=tuple(map(axes.get, program.inputs)))
    pg.eval(outputs := (pg.compile(batched) if seed % 3 == 0 else batched)(*inputs))
    for example in range(len(program.examples)):
        assert_values(program, zip(program.outputs, (np.asarray(x)[example] for x in outputs), strict=True), example)
