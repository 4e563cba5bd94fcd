"""Random programs give NumPy's bits when fused, when run one op at a time, and when compiled with state."""

import numpy as np
import pytest
from op_table import FULL
from random_programs import Program, wide

import parigrad as pg


def seeds(first, count):
    return range(first, first + count * (3 if FULL else 1))


def inputs_of(program):
    return [pg.asarray(program.values[place]) for place in program.inputs]


def assert_values(program, arrays):
    for place, array in arrays:
        actual, expected = np.asarray(array), program.values[place]
        np.testing.assert_array_equal(wide(actual), wide(expected), f"v{place} of\n{program}", strict=True)
        assert actual.dtype == expected.dtype


@pytest.mark.parametrize("seed", seeds(0, 60))
def test_fused_program_matches_numpy(seed, device):
    program = Program(seed)
    values = program.run(inputs_of(program))
    outputs = [(place, values[place]) for place in program.outputs]
    del values  # Whatever is still held would be stored.
    pg.eval(outputs)
    assert_values(program, outputs)


@pytest.mark.parametrize("seed", seeds(10_000, 20))
def test_program_with_every_value_held_matches_numpy(seed, device):
    program = Program(seed)
    values = program.run(inputs_of(program))
    pg.eval(values)
    assert_values(program, values.items())


@pytest.mark.parametrize("seed", seeds(20_000, 10))
def test_program_run_one_op_at_a_time_matches_numpy(seed, device):
    program = Program(seed)
    assert_values(program, program.run(inputs_of(program), after_each=pg.eval).items())


@pytest.mark.parametrize("seed", seeds(30_000, 60))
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
