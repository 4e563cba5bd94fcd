"""Written attention and rope in the kernels that only an NVIDIA GPU gets, on a real one or on the simulated one."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from planning import TARGETS, plan_for
from simulated_gpu.backend import simulated_cuda
from written_layers import FORMS

import parigrad as pg
from parigrad.backends.cuda import compiler
from parigrad.backends.cuda.target import generate, table_sets

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = [
    "long causal attention",
    "long attention with a finite fill",
    "long additive attention",
    "long attention with padding",
    "long attention with a stored bias",
    "long GPT-2 attention",
    "long attention with a bias after a stored mask",
]


@pytest.fixture
def gpu():
    with nullcontext() if pg.is_available("cuda") else simulated_cuda(), pg.default_device("cuda"):
        yield


def drawn(name, width):
    """With one example and one head, since the simulation is slow."""
    generator = np.random.default_rng(0)
    shapes = [tuple({2: 1, 8: width}.get(extent, extent) for extent in shape) for shape in FORMS[name].shapes]
    return [generator.uniform(-1, 1, shape).astype(pg.bfloat16) for shape in shapes]


def both_ways(name, *arrays):
    count = 1 if FORMS[name].op == "rope" else 3
    out, pullback = pg.vjp(lambda *x: FORMS[name].function(pg, *x, *arrays[count:]), *arrays[:count])
    return out, *pullback(arrays[0])


@pytest.mark.parametrize(("name", "width"), [*((name, 64) for name in NAMES), (NAMES[1], 16), ("Llama's rope", 8)])
def test_both_passes_match_float64(name, width, gpu):
    values = drawn(name, width)
    found = pg.compile(partial(both_ways, name))(*map(pg.asarray, values))
    with pg.default_device("cpu"), pg.exact():
        wanted = both_ways(name, *(pg.asarray(x, pg.float64) for x in values))
    for ours, theirs in zip(found, map(np.asarray, wanted), strict=True):
        assert_allclose(np.asarray(ours).astype(float), theirs, atol=2.0**-6 * np.abs(theirs).max())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_after_the_diagonal_spreads_as_written(name, operand, gpu):
    values = drawn(name, 64)
    values[operand][0, -1, 0, 3] = np.nan
    found = pg.compile(partial(FORMS[name].function, pg))(*map(pg.asarray, values))
    assert_array_equal(pg.isnan(found), np.isnan(FORMS[name].function(np, *(x.astype(float) for x in values))))


@pytest.mark.parametrize("name", [*NAMES[1:4], *NAMES[-2:]])
def test_the_kernels_compile(name, on_cpu):
    pytest.importorskip("cuda.pathfinder", reason="NVRTC is not installed")
    for step in plan_for("sm_90", partial(both_ways, name, *map(pg.asarray, drawn(name, 64)))).steps:
        source = generate(step.spec, table_sets(step), TARGETS["sm_90"])
        assert compiler.compile_source(source.text, "sm_90").startswith(b"\x7fELF")
