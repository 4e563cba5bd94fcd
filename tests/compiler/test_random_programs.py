"""Random programs give NumPy's bits however they are run."""

import os
import subprocess
import sys

import numpy as np
import pytest
from devices import is_software
from random_programs import seeds
from random_programs.exact import FUSED, LARGE_SHAPES, TILED, NonFiniteProgram, Program
from random_programs.thresholds import MAX_ELEMENTS, MAX_ELEMENTS_RARELY, Sizes, integers_in, thresholds
from random_programs.trials import (
    SHIFTS,
    assert_matches_when_compiled,
    assert_matches_when_fused,
    assert_values,
    inputs_of,
    run_seed,
)

import parigrad as pg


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
    assert_matches_when_compiled(Program(seed), calls=2)  # The second finds what the first left in the arena.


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


@pytest.mark.parametrize("seed", seeds(0, 24))
def test_program_in_three_neighbouring_sizes_matches_numpy(seed, device):
    run_seed(seed, most=1 << 16 if is_software(device) else MAX_ELEMENTS)


@pytest.mark.parametrize("seed", seeds(24, 24))
def test_program_with_run_time_sizes_gives_the_bits_of_fixed_ones(seed, device):
    run_seed(seed, most=1 << 16, run_time_sizes=True)


def test_sizes_are_drawn_on_both_sides_of_every_threshold():
    drawn = {n for seed in range(6000) for shift in SHIFTS for n in Sizes(seed, shift).shape(None)}
    wanted = {t for t in thresholds() if t <= MAX_ELEMENTS_RARELY}
    assert {512, 1 << 15, 8 * 128, 112 << 10, 1 << 22} <= wanted  # Named, in a comparison, derived, in a tuple.
    assert [t for t in wanted if not {t - 1, t, t + 1} <= drawn] == []


def test_a_threshold_beyond_the_random_programs_is_accounted_for():
    """Whoever adds one tests both of its sides, with a smaller value if need be, and lists it here."""
    beyond = {(t, file) for t, files in thresholds().items() for file in files if t > MAX_ELEMENTS_RARELY}
    assert beyond <= {
        (1 << 23, "compiler/passes/memory.py"),  # Bytes, which programs of a million elements pass.
        (1 << 27, "library/matmul/gpu.py"),  # Products, which they pass too.
        (1 << 24, "library/quantized/lowering.py"),  # The tests of these two ops lower them.
        (1 << 24, "library/attention/query_blocks.py"),
        (1 << 26, "library/attention/query_blocks.py"),
        (1 << 31, "library/convolution/vendor.py"),  # Products, from which cuDNN is used. Its tests force the choice.
        *((1 << n, "library/convolution/common.py") for n in (24, 28, 31)),  # Products, from which channels are last.
        (1 << 30, "compiler/passes/alignment.py"),  # Products. test_alignment.py passes it.
        (1 << 30, "library/convolution/shifted.py"),  # A larger plane keeps the packed GEMM.
        (112 << 23, "library/quantized/op.py"),  # The bits of an exponent, and no size.
        (1 << 62, "library/windows/op.py"),  # What an attribute may be.
        (1 << 30, "library/max_pool/op.py"),  # A larger plane is refused.
        (1 << 31, "library/loop/op.py"),  # A longer loop is refused.
        *((1 << 62, f"library/loop/{name}.py") for name in ("op", "guarded_transforms")),  # It stands for no limit.
        (1 << 24, "library/sort/common.py"),  # It only bounds the formula for a search's steps.
        (1 << 30, "ir/cpu/fused.py"),  # Larger indices are divided without a reciprocal.
        # The rest choose 64-bit indices, for arrays of gigabytes.
        ((1 << 31) - 1, "library/convolution/vendor.py"),
        ((1 << 31) - (1 << 24), "ir/gpu/hardware.py"),
        (1 << 30, "library/windows/op.py"),
        (1 << 31, "library/grouped_matmul/lowering.py"),
        (1 << 28, "library/fft/common.py"),
        (1 << 31, "library/scatter/lowering.py"),
        (1 << 31, "library/sort/lowering.py"),
    }


def test_a_new_threshold_is_found_however_it_is_written():
    source = "FEW = 3 << 10\ndef f(n):\n    return min(n, 2 * SIDE) if n > 777 else ceil_div(n, 1000)"
    assert integers_in(source, {"SIDE": 100}) == {3072, 200, 777, 1000}


def test_the_command_runs_a_range_of_seeds_on_several_processes():
    command = [sys.executable, "-m", "random_programs.campaign", "--first", "30", "--count", "3", "--processes", "2"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "cpu: 3 seeds passed (9 programs), 0 failed\n"), done.stderr
