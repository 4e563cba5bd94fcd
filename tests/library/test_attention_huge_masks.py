"""A mask that lowers all of a query's scores by a huge number, against the plain softmax formula in PyTorch."""

from contextlib import nullcontext

import numpy as np
import pytest
from op_table import assert_matches
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.library.attention import query_blocks
from parigrad.library.attention.op import ATTENTION

torch = pytest.importorskip("torch")


def drawn(queries, keys, width=16, dtype=pg.float32, heads=2):
    """One example for each size of mask. Scores are exact, so that a mask rounds them alike in any implementation."""
    generator, wide = np.random.default_rng(0), np.float64 if dtype is pg.float64 else np.float32
    sizes = np.array([-1e4, -1e6, -1e9, -1e30, np.finfo(wide).min], wide)
    shapes = [(len(sizes), length, heads, width) for length in (queries, keys, keys, queries)]
    arrays = [(generator.integers(-8, 9, shape) / 8).astype(dtype) for shape in shapes]
    is_hidden = generator.random((len(sizes), 1, queries, keys)) < 0.3
    is_hidden[:, :, ::2] = True
    return *arrays, is_hidden * sizes.reshape(-1, 1, 1, 1)


def plain(q, k, v, mask, causal=False):
    scores = torch.einsum("bthd,bshd->bhts", q, k) * 0.25 + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(k.shape[1] - q.shape[1] + 1) > 0, -np.inf)
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v)


def check(q, k, v, cotangent, mask, causal=False, attention=None):
    tensors = [torch.tensor(x.astype(mask.dtype), requires_grad=True) for x in (q, k, v, mask)]
    wanted = plain(*tensors, causal)
    wanted = [wanted, *torch.autograd.grad(wanted, tensors, torch.tensor(cotangent.astype(mask.dtype)))]
    attention = attention or (lambda q, k, v, mask: F.attention(q, k, v, mask=mask, causal=causal, scale=0.25))
    out, pullback = pg.vjp(attention, *map(pg.asarray, (q, k, v, mask)))
    pg.eval(found := [out, *pullback(pg.asarray(cotangent))])
    for ours, theirs in zip(found, wanted, strict=True):
        assert_matches(ours, theirs.detach().numpy().astype(float), "accumulated", q.dtype)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16, pg.float16], ids=str)
@pytest.mark.parametrize(("queries", "keys", "causal"), [(40, 70, True), (2, 600, False)], ids=["flash", "split keys"])
def test_the_kernels_give_the_plain_formula(queries, keys, causal, dtype, device):
    check(*drawn(queries, keys, dtype=dtype), causal)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "dtype"),
    [(20, 40, 16, pg.float32), (20, 40, 16, pg.bfloat16), (66, 70, 64, pg.bfloat16), (2, 150, 16, pg.bfloat16)],
    ids=["float32", "mma", "wgmma", "split keys"],
)
def test_cuda_kernels_give_the_plain_formula(queries, keys, width, dtype):
    with nullcontext() if pg.is_available("cuda") else simulated_cuda(), pg.default_device("cuda"):
        check(*(x[::2] for x in drawn(queries, keys, width, dtype, heads=1)))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("dtype", [pg.float32, pg.float64], ids=str)
def test_the_decomposition_gives_the_plain_formula(dtype, in_blocks, monkeypatch, on_cpu):
    if in_blocks:
        monkeypatch.setattr(query_blocks, "_MAX_SCORES", 1)
    with pg.exact():
        check(*drawn(70 + in_blocks, 75, dtype=dtype), causal=True)


def test_written_attention_gives_the_plain_formula(device):
    def written(q, k, v, mask):
        return pg.einsum("bhts,bshd->bthd", F.softmax(pg.einsum("bthd,bshd->bhts", q, k) * 0.25 + mask), v)

    check(*drawn(40, 70), attention=written)


def test_a_call_that_kept_no_row_maximum_has_the_same_gradients(on_cpu):
    def stored(q, k, v, mask):
        operands = (x._value for x in (q, k, v, pg.broadcast_to(mask, (5, 2, 40, 70))))
        return pg.Array(ATTENTION.all(*operands, scale=0.25, causal=False)[0])

    check(*drawn(40, 70), attention=stored)


def test_second_derivatives_are_those_of_the_plain_formula(on_cpu):
    x, direction, _, cotangent, mask = drawn(12, 12)
    weights, bias = torch.tensor(cotangent), torch.tensor(mask)
    wanted = torch.autograd.functional.hvp(
        lambda x: (plain(x, x, x, bias) * weights).sum(), torch.tensor(x), torch.tensor(direction)
    )[1]
    gradient = pg.grad(lambda x: (F.attention(x, x, x, mask=pg.asarray(mask)) * pg.asarray(cotangent)).sum())
    forward = pg.jvp(gradient, (pg.asarray(x),), (pg.asarray(direction),))[1]
    backward = pg.vjp(gradient, pg.asarray(x))[1](pg.asarray(direction))[0]
    for found in (forward, backward):
        assert_matches(found, wanted.numpy().astype(float), "accumulated")


def test_an_example_of_only_padding_trains_a_layer_as_in_pytorch(on_cpu):
    theirs, ours = torch.nn.MultiheadAttention(8, 2, batch_first=True), nn.MultiheadAttention(8, 2, batch_first=True)
    ours.load_state_dict({name: pg.asarray(x.numpy()) for name, x in theirs.state_dict().items()})
    x, padding = np.random.default_rng(0).normal(size=(2, 9, 8)).astype(np.float32), np.zeros((2, 9), np.float32)
    padding[0, 5:] = padding[1] = np.finfo(np.float32).min
    tensor = torch.tensor(x, requires_grad=True)
    theirs(tensor, tensor, tensor, key_padding_mask=torch.tensor(padding))[0].sum().backward()
    found = pg.grad(lambda x: ours(x, x, x, key_padding_mask=pg.asarray(padding))[0].sum())(pg.asarray(x))
    assert_matches(found, tensor.grad.numpy().astype(float), "accumulated")


@pytest.mark.parametrize("offset", [-1e4, -1e9, 1e30])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: F.cross_entropy(x, pg.arange(3)), lambda x: torch.nn.functional.cross_entropy(x, torch.arange(3))),
        (lambda x: F.log_softmax(x)[:, 0].sum(), lambda x: x.log_softmax(-1)[:, 0].sum()),
        (lambda x: pg.logsumexp(x, -1).sum(), lambda x: (x - x.detach().amax(-1, keepdim=True)).logsumexp(-1).sum()),
    ],
    ids=["cross_entropy", "log_softmax", "logsumexp"],
)
def test_other_softmaxes_keep_their_gradients_beside_a_huge_offset(ours, theirs, offset, device):
    x = (np.random.default_rng(0).normal(size=(3, 40)) + offset).astype(np.float32)
    theirs(tensor := torch.tensor(x.astype(float), requires_grad=True)).backward()
    assert_matches(pg.compile(pg.value_and_grad(ours))(pg.asarray(x))[1], tensor.grad.numpy(), "accumulated")
