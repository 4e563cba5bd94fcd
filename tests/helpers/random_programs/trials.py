"""Runs the programs of one seed on the default device, in neighbouring sizes, and raises if a value is wrong."""

import contextlib
import functools
from unittest import mock

import ml_dtypes
import numpy as np

import parigrad as pg
from parigrad.backends import backend_for, current_device
from random_programs.builder import wide
from random_programs.exact import SizedProgram
from random_programs.networks import Network, is_corner
from random_programs.thresholds import MAX_ELEMENTS_RARELY

SHIFTS = -1, 0, 1
# In units of what one rounding at each layer does. A long sum rounds many times, unless it is of narrow floats.
_ALLOWED = {pg.bfloat16: 12, pg.float32: 200, pg.float64: 2000}
_LONG_SUM = 1 << 16  # Beyond it, the error grows with the root of the length.
_NOISY_RUNS, _UNDERFLOW = 4, 2.0**-126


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
    return [array for _, array in outputs]


def assert_matches_when_compiled(program, calls=1, dynamic=False):
    @functools.partial(pg.compile, dynamic=dynamic)
    def step(*state):
        values = program.run(state)
        for place, array in zip(program.inputs, state, strict=True):
            if place in program.updates:
                array[...] = values[program.updates[place]]
        return [values[place] for place in program.outputs]

    for _ in range(calls):
        state = inputs_of(program)
        outputs = step(*state)
        assert_values(program, zip(program.outputs, outputs, strict=True))
        assert_values(program, zip([program.updates.get(place, place) for place in program.inputs], state, strict=True))
    return outputs


def _typical(x):
    return np.sqrt(np.mean(np.square(x)))


def network_results(network, is_compiled, dynamic=False):
    def both_ways(inputs, cotangents):
        outputs, pullback = pg.vjp(network.run, *inputs)
        return [*outputs, *pullback(cotangents)]

    given = [network.values[x] for x in network.inputs], network.cotangents
    given = [[pg.asarray(x.astype(network.dtype)) for x in part] for part in given]
    pg.eval(results := (pg.compile(both_ways, dynamic=dynamic) if is_compiled else both_ways)(*given))
    return results


def assert_network_matches(network, is_compiled):
    results = network_results(network, is_compiled)
    names = [*(f"v{x}" for x in network.outputs), *(f"the gradient of v{x}" for x in network.inputs)]
    unit, noisy = float(ml_dtypes.finfo(network.dtype).eps) / 2, []
    longest = 1 if network.dtype == pg.bfloat16 else max(max(x.shape, default=1) for x in network.values)
    allowed = _ALLOWED[network.dtype] * max(1, longest / _LONG_SUM) ** 0.5
    for number, (name, result, wanted) in enumerate(zip(names, results, network.expected(), strict=True)):
        assert (result.shape, result.dtype) == (np.shape(wanted), network.dtype), f"{name} of\n{network}"
        errors, spread = np.abs(wide(np.asarray(result)) - wanted), unit * np.abs(wanted) + _UNDERFLOW
        if not (errors <= allowed * (spread + _typical(spread))).all():  # Terms may have cancelled.
            noisy = noisy or [network.expected_with_noise(seed) for seed in range(_NOISY_RUNS)]
            spread = np.max([spread, *(np.abs(run[number] - wanted) for run in noisy)], 0)
        is_wrong = ~(errors <= allowed * (spread + _typical(spread)))
        assert not is_wrong.any(), (
            f"{is_wrong.sum()} of {is_wrong.size} elements are wrong, from {np.argwhere(is_wrong)[0].tolist()} on, by "
            f"up to {errors.max():.3g} where a typical one is {_typical(wanted):.3g} and one rounding moves any by "
            f"{spread.max():.3g}, in {name} of\n{network}"
        )
    return results


def run_seed(seed, most=MAX_ELEMENTS_RARELY, run_time_sizes=False):
    """A third of the seeds give programs that are known to the bit, in any dtype. The rest give gradients too.

    With `run_time_sizes`, each program first runs on kernels that take those, which must give the same bits.
    """
    is_compiled, is_exact = seed % 2, seed % 11 == 10 and not pg.ones(()).device.startswith("webgpu")
    is_network = seed % 3 or is_corner(seed)
    programs = [(Network if is_network else SizedProgram)(seed, shift, most) for shift in SHIFTS]
    with pg.exact() if is_exact else contextlib.nullcontext():
        general = [_with_run_time_sizes(program, is_compiled) for program in programs if run_time_sizes]
        with mock.patch.object(backend_for(current_device()), "takes_sizes", False):
            for number, program in enumerate(programs):
                if is_network:
                    fixed = assert_network_matches(program, is_compiled)
                else:
                    fixed = (assert_matches_when_compiled if is_compiled else assert_matches_when_fused)(program)
                for actual, wanted in zip(general[number], fixed, strict=True) if general else ():
                    np.testing.assert_array_equal(wide(actual.numpy()), wide(wanted.numpy()), str(program))


def _with_run_time_sizes(program, is_compiled):
    """Uncompiled work is generalized from the seed's earlier programs, where those differ only in their sizes."""
    if isinstance(program, Network):
        return network_results(program, is_compiled, dynamic=True)
    return assert_matches_when_compiled(program, dynamic=True) if is_compiled else assert_matches_when_fused(program)
