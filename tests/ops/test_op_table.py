"""Every registered op, on every device, against float64 NumPy and finite differences."""

import numpy as np
import pytest
from op_table import FULL, assert_matches, cases

import parigrad as pg
from parigrad.core.dtypes import is_float
from parigrad.graph.op import OPS
from parigrad.ops.cross_entropy import CROSS_ENTROPY

FACTORIZATIONS = ["solve", "cofactors", "det", "slogdet", "cholesky", "svdvals", "eigvalsh", "qr", "svd", "eigh", "eig"]
ON_HOST = [*FACTORIZATIONS, "on_pairs"]  # The host step of a factorization of complex matrices.


def scrambled(values):
    """An array with these values, as a view with its axes reversed in memory and the last of them flipped."""
    if values.ndim == 0:
        return pg.asarray(values)
    return pg.flip(pg.asarray(np.flip(values, -1).T.copy()).T, -1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", cases(), ids=str)
def test_matches_reference(case, device):
    inputs, before = case.inputs(), pg.stats().host_fallbacks
    results = case.assert_right()
    is_double = any(x.dtype in (pg.float64, pg.complex128) for x in (*inputs, *results))
    if case.op.name not in ON_HOST and not (is_double and device.startswith(("webgpu", "vulkan"))):
        assert pg.stats().host_fallbacks == before


@pytest.mark.parametrize("case", cases(lambda case: case.dtype is case.op.dtypes[0]), ids=str)
def test_reads_any_layout(case, device):
    inputs = case.inputs()
    for actual, expected in zip(case.apply(*map(scrambled, inputs)), case.reference(*inputs), strict=True):
        assert_matches(actual, expected, case.accuracy)


@pytest.mark.parametrize("case", cases(lambda case: case.op.decomposition and case.dtype is case.op.dtypes[0]), ids=str)
def test_decomposition_matches_reference(case, device):
    inputs = case.inputs()
    for actual, expected in zip(
        case.apply(*map(pg.asarray, inputs), decomposition=True), case.reference(*inputs), strict=True
    ):
        assert_matches(actual, expected, case.accuracy)


def each_and_all(numbers):
    return [[number] for number in numbers] + [list(numbers)] * (len(numbers) > 1)


def of_some(case, inputs, numbers):
    """The op as a function of the inputs with these numbers."""

    def apply(*varied):
        given = dict(zip(numbers, varied, strict=True))
        return case.apply(*(given[n] if n in given else pg.asarray(x) for n, x in enumerate(inputs)))

    return apply


def examples_of(case):
    """Three sets of inputs: the case's own, and two from other seeds."""
    draws = list(enumerate(case.sample.draws))
    others = [[np.asarray(draw(np.random.default_rng([seed, n]), case.dtype)) for n, draw in draws] for seed in (8, 9)]
    return [case.inputs(), *others]


def is_batched_in_tests(case):
    """Large samples and those of edge values test kernels, which batching leaves as they are."""
    inputs = case.inputs()
    is_random = any(x.tobytes() != other.tobytes() for x, other in zip(inputs, examples_of(case)[1], strict=True))
    is_empty = any(x.size == 0 for x in inputs)
    is_chosen = FULL or case.number < (1 if case.op.kind == "elementwise" else 6)
    is_chosen = is_chosen and case.op.name != "on_pairs"  # Only the compiler makes it, after all batching.
    return is_chosen and (is_random or is_empty) and sum(x.size for x in inputs) < 10_000


@pytest.mark.parametrize(
    "case", cases(lambda case: case.dtype is case.op.dtypes[0] and is_batched_in_tests(case)), ids=str
)
def test_batching_matches_the_reference_on_each_example(case, device):
    inputs, *_ = examples = examples_of(case)
    stacks = [pg.asarray(np.stack(values)) for values in zip(*examples, strict=True)]
    choices = each_and_all(range(len(inputs)))
    actual = [pg.vmap(of_some(case, inputs, varied))(*(stacks[n] for n in varied)) for varied in choices]
    pg.eval(actual)
    for varied, results in zip(choices, actual, strict=True):
        each = [case.reference(*(x if n in varied else inputs[n] for n, x in enumerate(one))) for one in examples]
        for result, expected in zip(results, zip(*each, strict=True), strict=True):
            assert_matches(result, np.stack(expected), case.accuracy)
    empty = pg.vmap(case.apply)(*(stack[:0] for stack in stacks))
    assert [np.asarray(x).shape for x in empty] == [(0, *x.shape[1:]) for x in actual[0]]


def is_differentiable(case):
    return case.sample.smooth and is_float(case.dtype) and is_float(case.reference(*case.inputs())[0].dtype)


def with_true_derivatives(case, results):
    """Statistics that keep a row's maximum apart have the derivatives that they would have if it were constant."""
    return results[:1] if case.op is CROSS_ENTROPY or case.sample.attrs.get("keeps_row_max") else results


def weights_for(case, inputs, dtype=np.float64):
    weights = random_like(case.reference(*inputs), dtype)
    return [w * (n < len(with_true_derivatives(case, weights))) for n, w in enumerate(weights)]


def gradients(case, inputs, weights):
    """The gradient of the weighted sum of the results, for each float input, as a function of those inputs."""
    floats = [number for number, x in enumerate(inputs) if is_float(x.dtype)]

    def weighted(*varied):
        results = of_some(case, inputs, floats)(*varied)
        return sum((result * pg.asarray(w, result.dtype)).sum() for result, w in zip(results, weights, strict=True))

    return floats, pg.grad(weighted, argnums=range(len(floats)))


def random_like(arrays, dtype=np.float64):
    generator = np.random.default_rng(1)
    return [np.asarray(generator.uniform(-1, 1, np.shape(x))).astype(dtype).astype(np.float64) for x in arrays]


def with_step(inputs, floats, directions, step):
    moved = {
        n: inputs[n].astype(np.float64) + step * direction for n, direction in zip(floats, directions, strict=True)
    }
    return [np.asarray(moved.get(n, x)) for n, x in enumerate(inputs)]


STEP = 1e-6  # Central differences in float64 are then good to about 1e-9.
FLOAT64_CASES = [case._replace(dtype=pg.float64) for case in cases(lambda case: case.dtype is pg.float32)]
SMOOTH_CASES = [case for case in FLOAT64_CASES if pg.float64 in case.op.dtypes and is_differentiable(case)]


@pytest.mark.parametrize("case", SMOOTH_CASES, ids=str)
def test_derivative_matches_finite_differences(case, device):
    inputs = case.inputs()
    weights = weights_for(case, inputs)
    floats, gradient = gradients(case, inputs, weights)
    for number, actual in zip(floats, gradient(*(pg.asarray(inputs[n]) for n in floats)), strict=True):
        (direction,) = random_like([inputs[number]])
        ends = [case.reference(*with_step(inputs, [number], [direction], step)) for step in (STEP, -STEP)]
        slope = sum(((up - down) * w).sum() for up, down, w in zip(*ends, weights, strict=True)) / (2 * STEP)
        assert actual.shape == direction.shape
        assert (np.asarray(actual) * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("case", [case for case in SMOOTH_CASES if FULL or case.number < 4], ids=str)
def test_forward_derivative_matches_finite_differences(case, device):
    inputs = case.inputs()
    floats = [number for number, x in enumerate(inputs) if is_float(x.dtype)]
    actual, expected = [], []
    for varied in each_and_all(floats):
        directions = [random_like(inputs)[number] for number in varied]
        actual.append(pg.jvp(of_some(case, inputs, varied), [inputs[number] for number in varied], directions)[1])
        ends = [case.reference(*with_step(inputs, varied, directions, step)) for step in (STEP, -STEP)]
        expected.append([np.subtract(up, down, dtype=float) / (2 * STEP) for up, down in zip(*ends, strict=True)])
    pg.eval(actual)
    for tangents, slopes in zip(actual, expected, strict=True):
        for tangent, slope in with_true_derivatives(case, list(zip(tangents, slopes, strict=True))):
            assert tangent.shape == slope.shape
            np.testing.assert_allclose(tangent, slope, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", [case for case in SMOOTH_CASES if case.number < 2], ids=str)
def test_second_derivative_matches_finite_differences(case, device):
    inputs = case.inputs()
    floats, gradient = gradients(case, inputs, weights_for(case, inputs))
    directions = random_like([inputs[n] for n in floats])

    def slope(*varied):
        return sum(
            (g * pg.asarray(direction)).sum() for g, direction in zip(gradient(*varied), directions, strict=True)
        )

    def varied(step):
        return [pg.asarray(with_step(inputs, floats, directions, step)[n]) for n in floats]

    bends = pg.grad(slope, argnums=range(len(floats)))(*varied(0))
    actual = sum((np.asarray(bend) * direction).sum() for bend, direction in zip(bends, directions, strict=True))
    expected = (slope(*varied(STEP)).item() - slope(*varied(-STEP)).item()) / (2 * STEP)
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "case", [case for case in SMOOTH_CASES if case.op.kind != "elementwise" and (FULL or case.number < 1)], ids=str
)
def test_batching_and_derivatives_commute(case):
    """The first reaches the batching rules that only derivatives use, the second what a decomposition may lose."""
    inputs, *_ = examples = examples_of(case)
    weights = weights_for(case, inputs)
    with pg.default_device("cpu"):
        floats, gradient = gradients(case, inputs, weights)
        stacks = [pg.asarray(np.stack([one[n] for one in examples])) for n in floats]

        def total(*varied):
            results = pg.vmap(of_some(case, inputs, floats))(*varied)
            return sum((x * pg.asarray(w, x.dtype)).sum() for x, w in zip(results, weights, strict=True))

        each = [gradient(*one) for one in zip(*stacks, strict=True)]
        both = pg.vmap(gradient)(*stacks), pg.grad(total, range(len(floats)))(*stacks)
        pg.eval(each, both)
    for actual in both:
        for found, expected in zip(actual, zip(*each, strict=True), strict=True):
            np.testing.assert_allclose(found, np.stack(expected), rtol=1e-9, atol=1e-12)


@pytest.mark.sampled(0.15)
@pytest.mark.parametrize(
    "case", cases(lambda c: c.dtype in (pg.float32, pg.bfloat16) and is_differentiable(c)), ids=str
)
def test_tuned_derivative_matches_float64(case, device):
    """The float64 derivative runs on primitives alone, and finite differences have checked it above."""
    inputs = case.inputs()
    weights = weights_for(case, inputs, case.dtype)
    floats, gradient = gradients(case, inputs, weights)
    actual = gradient(*(pg.asarray(inputs[n]) for n in floats))
    with pg.default_device("cpu"):
        expected = gradient(*(pg.asarray(inputs[n], pg.float64) for n in floats))
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype == case.dtype
        assert_matches(found, np.asarray(wanted), "accumulated")


def test_every_op_with_a_reference_has_samples():
    assert [op.name for op in OPS.values() if op.reference is not None and not op.samples] == []
