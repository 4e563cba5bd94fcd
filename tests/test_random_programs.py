"""Random programs give NumPy's bits however they are run, and their derivatives match finite differences."""

import numpy as np
import pytest
from op_table import FULL
from random_programs.builder import wide
from random_programs.exact import FUSED, Program
from random_programs.smooth import SmoothProgram

import parigrad as pg


def seeds(first, count):
    return range(first, first + count * (3 if FULL else 1))


def inputs_of(program):
    return [pg.asarray(program.values[place]) for place in program.inputs]


def assert_values(program, arrays, example=0):
    for place, array in arrays:
        actual, expected = np.asarray(array), program.examples[example][place]
        np.testing.assert_array_equal(wide(actual), wide(expected), f"v{place} of\n{program}", strict=True)
        assert actual.dtype == expected.dtype


@pytest.mark.parametrize("seed", seeds(0, 40))
def test_fused_program_matches_numpy(seed, device):
    program = Program(seed, shapes_follow_data=True)
    values = program.run(inputs_of(program))
    outputs = [(place, values[place]) for place in program.outputs]
    del values  # Whatever is still held would be stored.
    pg.eval(outputs)
    assert_values(program, outputs)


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


@pytest.mark.parametrize("seed", seeds(40_000, 2))
def test_programs_on_kernels_shared_between_shapes_match_numpy(seed, device, padding):
    def evaluate_some(value):
        if program.chance(0.3):
            pg.eval(value)

    for part in range(3):  # One alone may have nothing that can be padded.
        program = Program(3 * seed + part, moves=FUSED, most_elements=4000)
        values = program.run(inputs_of(program), after_each=evaluate_some)
        assert_values(program, [(place, values[place]) for place in (*program.outputs, *values)])
    assert padding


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


@pytest.mark.parametrize("seed", seeds(60_000, 10))
def test_derivatives_of_a_smooth_program_match_finite_differences(seed, device):
    def outputs_of(point, xp=pg):
        given = dict(zip(program.continuous, point, strict=True))
        values = program.run([xp.asarray(given.get(place, program.values[place])) for place in program.inputs], xp=xp)
        return [values[place] for place in program.outputs]

    def like(places):
        return [np.asarray(program.draw_values(program.values[n].shape, program.values[n].dtype)) for n in places]

    def moved(step):
        return outputs_of([x + step * dx for x, dx in zip(point, direction, strict=True)], np)

    def loss(point):
        return sum((x * pg.asarray(w)).sum() for x, w in zip(outputs_of(point), weights, strict=True))

    def dot(xs, ys):
        return sum((np.asarray(x) * y).real.sum() for x, y in zip(xs, ys, strict=True))

    program, step = SmoothProgram(seed), 1e-7
    point = [program.values[place] for place in program.continuous]
    direction, weights, arrays = like(program.continuous), like(program.outputs), [*map(pg.asarray, point)]
    _, tangents = pg.jvp(outputs_of, (arrays,), ([*map(pg.asarray, direction)],))
    pg.eval(tangents, gradients := pg.grad(loss)(arrays))
    for tangent, ahead, behind in zip(tangents, moved(step), moved(-step), strict=True):
        # Values below 30 carry errors of about 1e-14, which the difference divides by the step.
        np.testing.assert_allclose(np.asarray(tangent), (ahead - behind) / (2 * step), 1e-6, 1e-6, err_msg=str(program))
    np.testing.assert_allclose(dot(gradients, direction), dot(tangents, weights), 1e-10, 1e-10, err_msg=str(program))
