"""Under `autocast`, what could overflow a narrow float, or needs more precision, is float32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

VALUES = np.array([[400, 0], [-384, 40000], [2**-20, 30000]], np.float16)


def test_a_squared_error_beyond_float16_and_its_gradient(device):
    def loss(weight):
        with pg.autocast(pg.float16):
            out = pg.ones((4, 1)) @ weight
            return nn.MSELoss()(out, pg.zeros_like(out))

    for run in (pg.value_and_grad(loss), pg.compile(pg.value_and_grad(loss))):
        value, gradient = run(pg.asarray([[400.0, 0.0]]))
        assert (value.dtype, value.item(), gradient.tolist()) == (pg.float32, 80000, [[400, 0]])


def ones(x):
    return pg.ones_like(x)


SENSITIVE = {
    **{
        loss.__name__: lambda x, loss=loss: loss(x, -x, reduction="sum")
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
    },
    "binary_cross_entropy": lambda x: F.binary_cross_entropy((x > 1).astype(x.dtype), ones(x) / 4),
    "kl_div": lambda x: F.kl_div(x, abs(x), reduction="batchmean"),
    "margin_ranking_loss": lambda x: F.margin_ranking_loss(-x, x, ones(x), reduction="none"),
    "cosine_embedding_loss": lambda x: F.cosine_embedding_loss(x, ones(x), ones(x[:, 0])),
    "triplet_margin_loss": lambda x: F.triplet_margin_loss(x, -x, x),
    "nll_loss": lambda x: F.nll_loss(F.log_softmax(x), [1, 0, 0]),
    "log of softmax": lambda x: pg.log(F.softmax(x[:1] / 8)),
    "softplus": lambda x: F.softplus(x / 1024),
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, ones(x)),
    "pairwise_distance": lambda x: F.pairwise_distance(x, -x),
    "pow": lambda x: x**2 + 2 ** (x / 1024) + pg.square(x),
    "reciprocal": lambda x: pg.reciprocal(x) + pg.rsqrt(abs(x)),
    "exponentials": lambda x: pg.stack([f(x / 1024) for f in (pg.exp, pg.exp2, pg.expm1, pg.sinh, pg.cosh, pg.tan)]),
    "logarithms": lambda x: pg.stack([f(abs(x)) for f in (pg.log, pg.log2, pg.log10, pg.log1p)]),
    "vector_norm": lambda x: pg.linalg.norm(x, 1, axis=0),
    "matrix_norm": lambda x: pg.linalg.matrix_norm(x, ord=1),
    "det": lambda x: pg.linalg.det(x[:2]),
    "lstsq": lambda x: pg.linalg.lstsq(x, x[:, ::-1] / 2)[0],
    "prod": lambda x: x[1].prod(),
    "cumprod": lambda x: x[1].cumprod(),
    **{name: getattr(pg, name) for name in ("sum", "nansum", "cumsum", "logsumexp", "var", "std", "nanvar", "cov")},
}


@pytest.mark.sampled(1 / 6)
@pytest.mark.parametrize("name", SENSITIVE)
def test_a_sensitive_function_gives_what_it_gives_for_float32(device, name):
    f, x = SENSITIVE[name], pg.asarray(VALUES)
    with pg.autocast(pg.float16):
        result = f(x)
    assert result.dtype == pg.float32
    assert_allclose(result.numpy(), f(x.astype(pg.float32)).numpy(), rtol=1e-6, atol=1e-8)
    assert f(x).dtype == pg.float16 or name == "nll_loss"


def test_the_rest_keep_their_dtype(on_cpu):
    x = pg.ones((2, 2), pg.bfloat16)
    with pg.autocast(pg.bfloat16):
        narrow = x * 2, pg.tanh(x), F.gelu(x), x.mean(), x.max(), F.layer_norm(x), x.sum(dtype=pg.bfloat16)
        assert {result.dtype for result in narrow} == {pg.bfloat16}
        assert (pg.exp(x.astype(pg.float64)).dtype, (pg.arange(2) ** 2).sum().dtype) == (pg.float64, pg.int64)
