"""A rewritten layer is as close to float64 as the ops written, and keeps their NaNs and infinities.

Exact mode gives the results of the ops written, and NumPy those of float64.
"""

from functools import partial

import numpy as np
import pytest
from devices import is_webgpu
from numpy.testing import assert_array_equal
from written_layers import FORMS, fused_ops, ops_after_rewriting

import parigrad as pg
from parigrad.compiler.patterns import anchors
from parigrad.runtime import plan_cache

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SLACK = {pg.float32: 2.0**-21, pg.bfloat16: 2.0**-9, pg.float16: 2.0**-12}  # The last rounding may fall either way.


def ordinary(form, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape) for shape in form.shapes]


def nasty(form):
    """Each operand in turn gets each kind of trouble."""
    yield "ordinary", ordinary(form)
    for number in range(len(form.shapes)):
        changes = {"offset": lambda x: x + 1000, "large": lambda x: x * 1e5, "tiny": lambda x: x * 1e-25}
        changes |= {"huge": lambda x: x * 1e25, "zero": np.zeros_like, "negative": lambda x: -np.abs(x) - 3}
        for name, change in changes.items():
            values = ordinary(form)
            values[number] = change(values[number])
            yield f"operand {number} {name}", values
        for special in (np.nan, np.inf, -np.inf):
            for place in (0, -1):
                values = ordinary(form)
                values[number].flat[place] = special
                yield f"operand {number} has {special} at {place}", values


def results(function, values, dtype):
    made = function(*(pg.asarray(x) if x.dtype == dtype else pg.asarray(x, dtype) for x in values))
    return [np.asarray(x).astype(np.float64) for x in (made if isinstance(made, tuple) else [made])]


def as_written(function, values, dtype):
    with pg.default_device("cpu"), pg.exact():
        return results(function, values, dtype)


def error(found, wanted, counts):
    return float(np.linalg.norm((found - wanted)[counts] / (np.abs(wanted[counts]).max(initial=0) or 1)))


def check_accuracy(found, written, wanted, moved, dtype, case):
    """`moved` is what float64 gives if the inputs move by one float32 rounding, which no float32 sum can avoid."""
    counts = np.isfinite(written) & np.isfinite(wanted)
    rounding = error(wanted * (1 + SLACK[dtype]), wanted, counts) + error(moved, wanted, counts)
    assert error(found, wanted, counts) <= 1.5 * error(written, wanted, counts) + rounding, case


def without_patterns(form, dtype):
    """The ops written, for a device with no exact mode. It may round a multiply-add twice, where the cpu does not."""
    function = pg.compile(partial(form.function, pg))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anchors, "_IS_ANCHOR", {})
        patch.setattr(plan_cache, "_caches", {})
        results(function, ordinary(form), dtype)
    return function


def check_form(form, dtype, device="cpu"):
    function = pg.compile(partial(form.function, pg))
    plain = without_patterns(form, dtype) if is_webgpu(device) else None
    for case, values in nasty(form):
        with np.errstate(all="ignore"):
            values = [x.astype(dtype) for x in values]
            (found,), (written,) = results(function, values, dtype), as_written(function, values, dtype)
            wanted = form.function(np, *(x.astype(np.float64) for x in values))
            assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (found, written)), case)
            jitters = [1 + np.sign(x) * 2.0**-24 for x in ordinary(form, seed=1)]
            moved = form.function(np, *(x.astype(np.float64) * y for x, y in zip(values, jitters, strict=True)))
            (written,) = [written] if plain is None else results(plain, values, dtype)
            check_accuracy(found, written, wanted, moved, dtype, case)


@pytest.mark.sampled(0.15)
@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_a_rewritten_layer_keeps_the_contract(name, dtype, device):
    form = FORMS[name]
    arrays = [pg.zeros(shape, dtype) for shape in form.shapes]
    assert fused_ops(partial(form.function, pg), *arrays) == [form.op]
    check_form(form, dtype, device)


@pytest.mark.parametrize(
    "name", ["textbook layer norm", "Llama's RMS norm", "JAX's softmax", "GPT-2's GELU", "Llama's attention"]
)
def test_float16_overflows_where_it_was_written_to(name, on_cpu):
    check_form(FORMS[name], pg.float16)


@pytest.mark.parametrize("name", FORMS)
def test_exact_mode_gets_no_pattern(name, on_cpu):
    form = FORMS[name]
    with pg.exact():
        found = fused_ops(partial(form.function, pg), *map(pg.zeros, form.shapes))
    assert found in ([], ["softmax"] if form.op == "attention" else [])  # Such a form may call the library's.


def gradients(form, cotangent):
    count = 1 if form.op == "rope" else len(form.shapes)

    def pulled(*arrays):
        out, pullback = pg.vjp(lambda *x: form.function(pg, *x, *arrays[count:]), *arrays[:count])
        return pullback(pg.asarray(cotangent, out.dtype))

    return pulled


@pytest.mark.sampled(0.1)
@pytest.mark.parametrize("name", FORMS)
def test_gradients_are_those_of_the_ops_written(name, device):
    form = FORMS[name]
    cotangent = np.random.default_rng(1).normal(size=form.function(np, *ordinary(form)).shape).astype(np.float32)
    function, cases = pg.compile(gradients(form, cotangent)), [ordinary(form)]
    if form.op == "attention" and len(form.shapes) > 3:  # Whole rows are masked.
        cases.append([*cases[0][:3], -np.abs(cases[0][3]) - 3, *cases[0][4:]])
    for values in cases:
        values = [x.astype(np.float32) for x in values]
        for found, written in zip(
            results(function, values, pg.float32), as_written(function, values, pg.float32), strict=True
        ):
            if np.isfinite(written).all() and np.isfinite(form.function(np, *values)).all():
                np.testing.assert_allclose(found, written, rtol=1e-4, atol=2e-5 * max(np.abs(written).max(), 1))
    with pg.default_device("cpu"):
        backward = f"{form.op}_backward" if form.op in ("norm", "gelu", "attention") else form.op
        assert backward in ops_after_rewriting(function, *map(pg.zeros, form.shapes))


@pytest.mark.parametrize("name", ["textbook layer norm", "Llama's RMS norm", "softmax", "log-softmax", "GPT-2's GELU"])
def test_a_row_that_where_drops_does_not_poison_a_gradient(name, on_cpu):
    form = FORMS[name]
    x, *rest = [x.astype(np.float32) for x in ordinary(form)]
    x[1] = np.nan

    def loss(x, *rest):
        return pg.where(pg.arange(3).reshape(3, 1, 1) == 1, 0, form.function(pg, x, *rest) ** 3).sum()

    function = pg.grad(loss, tuple(range(len(form.shapes))))
    for found, written in zip(*(f(function, [x, *rest], pg.float32) for f in (results, as_written)), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, written, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.op != "attention"])
def test_a_gradient_is_finite_where_the_written_one_is(name, on_cpu):
    form = FORMS[name]
    cotangent = np.random.default_rng(1).normal(size=form.function(np, *ordinary(form)).shape).astype(np.float32)
    function = gradients(form, cotangent)
    for special in (np.nan, np.inf, -np.inf):
        values = [x.astype(np.float32) for x in ordinary(form)]
        values[0].flat[0] = special
        for pair in zip(*(run(function, values, pg.float32) for run in (results, as_written)), strict=True):
            found, written = (np.where(np.isfinite(x), x, np.nan) for x in pair)
            np.testing.assert_allclose(found, written, rtol=1e-3, atol=1e-4, err_msg=str(special))
