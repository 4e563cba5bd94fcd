"""Large products of 16-bit floats reach cuBLASLt with aligned rows."""

import numpy as np
import pytest
from planning import plan_for

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.compiler.plan import kernels_of
from parigrad.ir.specs import Call


def head(x, weight, bias):
    out, pullback = pg.vjp(F.linear, x, weight, bias)
    return out, *pullback(pg.tanh(out))


@pytest.mark.parametrize("sides", [(2048, 768, 1027), (2051, 773, 1024)])
def test_every_operand_of_both_passes_is_aligned(sides, on_cpu):
    rows, inner, columns = sides
    pg.eval(arrays := [pg.zeros(shape, pg.bfloat16) for shape in ((rows, inner), (columns, inner), (columns,))])
    specs = [step.spec for step in kernels_of(plan_for("sm_86", lambda: head(*arrays)).steps)]
    products = [spec for spec in specs if isinstance(spec, Call) and spec.op == "matmul"]
    assert len(products) == 3
    assert all(max(x.layout.strides) % 8 == 0 for spec in products for x in spec.operands[:2])
    assert all(spec.results[0].shape[1] % 8 == 0 for spec in products)


def test_padding_changes_no_result(device):
    if device != "cuda":
        pytest.skip("only cuBLASLt needs padding")
    generator = np.random.default_rng(0)
    shapes = (2051, 773), (1027, 773), (1027,)
    arrays = [pg.asarray(generator.normal(0, 0.05, shape), pg.bfloat16, device=device) for shape in shapes]
    out, *grads = (x.astype(pg.float64).numpy() for x in pg.compile(head)(*arrays))
    x, weight, bias = (x.astype(pg.float64).numpy() for x in arrays)
    grad = np.tanh(out)
    for actual, expected in zip(
        (out, *grads), (x @ weight.T + bias, grad @ weight, grad.T @ x, grad.sum(0)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-7 * np.abs(expected).max())
