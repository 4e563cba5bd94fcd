"""`torch.compile(backend="parigrad")` against eager PyTorch, on the cpu and on cuda."""

import copy
import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parigrad as pg
from parigrad.frontends.torch.backend import FallbackWarning, compile_graph, fallbacks

pytestmark = pytest.mark.filterwarnings("error::parigrad.frontends.torch.backend.FallbackWarning")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # Sums of float32 in another order, through a few layers.
LONG_WAIT = 200_000_000  # Clock cycles, so that we would overtake a stream that we did not wait for.


@pytest.fixture(autouse=True)
def home(device, monkeypatch):
    if device == "webgpu" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"this PyTorch cannot use {device}")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch._dynamo.reset()
    torch.manual_seed(0)
    fallbacks.clear()
    return device


def compiled(f, **options):
    return torch.compile(f, backend=compile_graph, **options)


def results_and_gradients(f, inputs, parameters=()):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = f(*inputs)
    weights = torch.linspace(-1, 2, out.numel(), device=out.device).reshape(out.shape).to(out.dtype)
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    return out, torch.autograd.grad(out, leaves, weights, allow_unused=True)


def assert_trains_alike(model, *batches, **options):
    twin = copy.deepcopy(model)
    ours = compiled(twin, **options)
    for inputs in batches:
        actual = results_and_gradients(ours, inputs, twin.parameters() if isinstance(twin, nn.Module) else ())
        expected = results_and_gradients(model, inputs, model.parameters() if isinstance(model, nn.Module) else ())
        assert_close(actual, expected, **CLOSE)
    if isinstance(model, nn.Module):
        assert_close(twin.state_dict(), model.state_dict(), **CLOSE)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["parigrad"]
    assert importlib.metadata.EntryPoint("parigrad", value, "torch_dynamo_backends").load() is compile_graph


@pytest.mark.parametrize("training", [True, False])
def test_a_convolutional_network_trains_and_updates_its_buffers(home, training):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2, groups=2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 5)),
    )
    x = torch.randn(2, 4, 3, 8, 8, device=home)
    assert_trains_alike(model.to(home).train(training), [x[0]], [x[1]])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32, padding_idx=1), nn.Linear(32, 50, bias=False)
        self.norm, self.last_norm, self.qkv = nn.LayerNorm(32), nn.RMSNorm(32), nn.Linear(32, 96)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return F.cross_entropy(self.head(self.last_norm(x))[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def test_a_decoder_with_tied_weights_trains_at_changing_sizes_without_new_kernels(home):
    model, batches = Decoder().to(home), [torch.randint(50, (3, n), device=home) for n in (9, 11, 13, 10, 12)]
    ours = compiled(model, dynamic=True)
    for number, tokens in enumerate(batches):
        if number == 1:
            before = pg.stats(home).kernels_compiled
        actual, expected = (results_and_gradients(f, [tokens], model.parameters()) for f in (ours, model))
        assert_close(actual, expected, **CLOSE)
    assert pg.stats(home).kernels_compiled == before


def test_attention_and_its_gradient_reach_the_fused_kernels(home):
    with pg.profile() as profile:
        results_and_gradients(compiled(F.scaled_dot_product_attention), torch.randn(3, 2, 2, 64, 32, device=home))
    table = profile.table(None)
    assert "attention_backward" in table and "matmul" not in table


def test_cross_entropy_saves_nothing_as_large_as_its_logits_but_those(home):
    logits, target = torch.randn(6, 50, device=home).bfloat16().requires_grad_(), torch.arange(6, device=home)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(lambda x: F.cross_entropy(x.float(), target))(logits)
    assert [x.data_ptr() for x in saved if x.numel() >= logits.numel()] == [logits.data_ptr()]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_with_weights_smoothing_and_ignored_targets(home, reduction):
    options = {"weight": torch.rand(5, device=home), "ignore_index": 2, "label_smoothing": 0.1, "reduction": reduction}
    inputs = torch.randn(3, 5, 4, device=home), torch.randint(5, (3, 4), device=home)
    assert_trains_alike(lambda x, target: F.cross_entropy(x, target, **options), inputs)


@pytest.mark.parametrize(
    "shapes", [[(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6), (4, 1, 7)], [(3, 5, 8), (1, 7, 8), (1, 7, 8), (5, 7)]]
)
def test_attention_with_shared_heads_and_a_learned_bias_has_pytorchs_strides(home, shapes):
    def f(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    inputs = [torch.randn(shape, device=home) for shape in shapes]
    assert_trains_alike(f, inputs)
    with torch.inference_mode():
        assert_close(compiled(f)(*inputs), f(*inputs), check_stride=True, **CLOSE)


def test_a_transformer_layer_keeps_its_attention_whole(home):
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, 0.0).to(home), torch.randn(40, 2, 16, device=home)
    with pg.profile() as profile:
        assert_trains_alike(layer, [x])
    assert "attention_backward" in profile.table(None)


@pytest.mark.filterwarnings("ignore::parigrad.frontends.torch.backend.FallbackWarning")
def test_pytorchs_own_transforms_work_inside_the_graph(home):
    f = torch.func.vmap(torch.func.grad(lambda x, target: F.cross_entropy(x, target)))
    inputs = torch.randn(3, 4, 5, device=home), torch.randint(5, (3, 4), device=home)
    assert_close(compiled(f)(*inputs), f(*inputs))


def test_changing_images_and_numbers_share_kernels(home):
    def f(x, start):
        return F.max_pool2d(x.sin(), 3, 2)[:, start:].cos().flatten(1) * start

    ours = compiled(f, dynamic=True)
    for number, (side, start) in enumerate([(41, 2), (45, 3), (49, 4), (3, 0), (5, 1)]):
        before, x = pg.stats(home).kernels_compiled, torch.randn(2, 9, side, side, device=home)
        actual, expected = (results_and_gradients(lambda x: g(x, start), [x]) for g in (ours, f))  # noqa: B023
        assert_close(actual, expected)
        assert number != 2 or pg.stats(home).kernels_compiled == before


@pytest.mark.parametrize("mask", ["causal", "bool", "huge"])
def test_attention_with_masks_and_more_keys_than_queries(home, mask):
    keep = torch.rand(2, 1, 5, 16, device=home) < 0.7
    options = {
        "causal": {"is_causal": True},
        "bool": {"attn_mask": keep, "scale": 0.5},
        "huge": {"attn_mask": torch.where(keep, torch.randn(keep.shape, device=home), -1e9)},
    }[mask]
    inputs = [torch.randn(2, 4, length, 8, device=home) for length in (5, 16, 16)]
    assert_trains_alike(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), inputs)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_of_pytorchs_gpu_attention_kernels_is_replaced(home, kernel):
    if home != "cuda":
        pytest.skip("they are chosen only on cuda")
    inputs = torch.randn(3, 2, 4, 72, 64, device=home).half()
    expected = results_and_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), inputs.float())
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        actual = results_and_gradients(compiled(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)), inputs)
    assert_close(actual, expected, rtol=1e-2, atol=1e-2, check_dtype=False)


def test_products_with_experts_and_their_gradients(home):
    def by_hand(x, weights):
        return torch.cat([x[:8] @ weights[0], x[8:] @ weights[2]])

    ends, inputs = torch.tensor([8, 8, 24], device=home).int(), [torch.randn(24, 16), torch.randn(3, 16, 8)]
    inputs = [x.to(home, torch.bfloat16) for x in inputs]
    actual = results_and_gradients(compiled(lambda x, weights: torch._grouped_mm(x, weights, ends)), inputs)
    assert_close(actual, results_and_gradients(by_hand, inputs))


def test_weight_norm_shrinking_and_upsampling_train(home):
    layers = nn.Softshrink(0.1), nn.Hardshrink(0.1), nn.Upsample(scale_factor=1.5, mode="linear")
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3), dim=2), *layers)
    assert_trains_alike(model.to(home), [torch.randn(2, 3, 8, device=home)])


def test_only_the_op_that_finds_a_size_from_values_is_left_to_pytorch(home):
    def f(x):
        return x[torch.nonzero(x[:, 0] > 0)[:, 0]].softmax(1) * x[0]

    batches = [[torch.randn(9, 4, device=home) + shift] for shift in (0, 1, -1, -9, 9)]
    with pytest.warns(FallbackWarning):
        assert_trains_alike(f, *batches, fullgraph=True)
    assert list(fallbacks) == ["aten.nonzero.default"]


@pytest.mark.parametrize(("upper", "left", "unit"), [(False, True, True), (True, True, False), (True, False, False)])
def test_triangular_systems_and_their_gradients(home, upper, left, unit):
    a = torch.randn(3, 11, 11, device=home) * 0.3 + 2 * torch.eye(11, device=home)
    inputs = a, torch.randn((11, 4) if left else (4, 11), device=home)
    assert_trains_alike(
        lambda *x: torch.linalg.solve_triangular(*x, upper=upper, left=left, unitriangular=unit), inputs
    )


def test_autocast_gives_pytorchs_dtypes(home):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)).to(home), torch.randn(5, 8).to(home)
    with torch.autocast(home, torch.bfloat16):
        actual, expected = (results_and_gradients(f, [x], model.parameters()) for f in (compiled(model), model))
    assert actual[0].dtype == torch.bfloat16
    assert_close(actual, expected, rtol=3e-2, atol=3e-2)  # A few roundings to eight bits.


def test_dropout_follows_pytorchs_seed_and_masks_the_gradient_alike(home):
    f, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4000, device=home, requires_grad=True)
    torch.manual_seed(1)
    first, second = f(x), f(x)
    torch.manual_seed(1)
    assert torch.equal(f(x), first) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and 900 < (first == 0).sum() < 1100
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointing_recomputes_the_same_dropout(home, is_inside):
    def block(x):
        return F.dropout(x.exp(), 0.5) * 3

    inner = block if is_inside else compiled(block)

    def f(x):
        return checkpoint(inner, x, use_reentrant=False)

    x = torch.randn(200, device=home, requires_grad=True)
    out = (compiled(f) if is_inside else f)(x)
    assert 60 < (out == 0).sum() < 140
    assert_close(torch.autograd.grad(out.sum(), x)[0], out)


def test_writes_to_inputs_and_to_their_views_are_seen(home):
    def f(x, y):
        x[1:, ::2].mul_(2)
        y.add_(x[0])
        return x.t(), y + 1

    x, y = torch.randn(3, 4, device=home), torch.randn(4, device=home)
    twins = x.clone(), y.clone()
    actual = compiled(f)(x, y)
    assert_close((actual, x, y), (f(*twins), *twins))
    assert actual[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[1:]])
def test_inputs_of_any_layout_are_overwritten_together(home, part):
    def f(x, y):
        old = x.clone()
        x.copy_(y.flip(0))
        y.mul_(old)
        return old + 1

    ours, values = compiled(f), torch.randn(2, 5, 6, device=home)
    actual, expected = ([x.clone() for x in values] for _ in range(2))
    for _ in range(3):
        assert_close((ours(*map(part, actual)), actual), (f(*map(part, expected)), expected))


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer_updates_its_weights_in_place(home, foreach):
    models = [model := nn.Linear(4, 3).to(home), copy.deepcopy(model)]
    for each, wrap in zip(models, (compiled, lambda f: f), strict=True):
        step = wrap(torch.optim.AdamW(each.parameters(), 0.1, amsgrad=True, foreach=foreach).step)
        for n in range(3):
            each(torch.arange(4.0, device=home) + n).square().sum().backward()
            step()
    assert_close(*(each.state_dict() for each in models))


def test_a_result_is_pytorchs_own_to_resize(home):
    assert compiled(torch.exp)(torch.zeros(2, device=home)).resize_(1000)[:2].tolist() == [1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_pytorchs_strides_for_inputs_of_any_layout(home, dynamic):
    def f(x):
        y = x * 2
        return y, y.transpose(0, 2)[1:, :, ::2], x.contiguous() + 1, y.sum(1, keepdim=True).expand(x.shape)

    base = torch.randn(4, 5, 6, device=home)
    for x in (base, base.permute(2, 0, 1), base[1:, :, ::2], base[:, :1].expand(4, 3, 6), base[1:]):
        assert_close(compiled(f, dynamic=dynamic)(x), f(x), check_stride=True)


def test_results_share_memory_exactly_where_pytorchs_do(home):
    def f(x):
        y = x + 1
        return y, y[1], x + 1, x.clone(), torch.zeros_like(x), torch.tensor([1.0, 2.0], device=x.device)

    ours, x = compiled(f), torch.ones(2, 3, device=home)
    for _ in range(4):
        actual, expected = ours(x), f(x)
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            for each in pair:
                each.add_(10**number)
        assert_close(actual, expected)
    assert x.eq(1).all()


def test_inputs_and_results_are_not_copied(home):
    x, f = torch.randn(256, 256, device=home), compiled(lambda x: (x.t() @ x).t())
    f(x.t())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        f(x.t())
    assert not {"aten::copy_", "aten::clone", "aten::mm"} & {event.name for event in profile.events()}


def test_as_strided_sees_the_memory_that_it_would_in_pytorch(home):
    def f(x):
        return (x.t() + 1).as_strided((2, 3), (1, 2), 1) * 2

    x = torch.randn(3, 4, device=home)
    assert_close(compiled(f)(x), f(x))
    with pytest.warns(FallbackWarning, match="as_strided"):
        at_offset = compiled(lambda row: row.as_strided((2,), (1,), 1) * 2)
        for row in x:
            assert_close(at_offset(row), x[0, 1:3] * 2)


def test_ops_outside_core_aten_on_ties_edges_and_nan(home):
    def f(x, gaps, index):
        return (
            *(gaps.median(1).values, gaps.nanmedian(1).values, gaps.nanmedian(), x.kthvalue(2, 0, True).values),
            *(x.histc(4, -1, 1), torch.nonzero_static(x, size=14), x.diagonal_scatter(x[0, :2], -1), F.pdist(x)),
            *(x.put(index, x[0], True), x.index_reduce(1, index, x * 2, "amax", include_self=False), gaps.angle()),
        )

    x = torch.tensor([[-1, 0, 0.5, 1], [2, 0.5, 0, -0.5], [-3, 1, 0.25, 0.75]], device=home)
    inputs = x, x.masked_fill(x > 0.9, torch.nan).index_fill(0, torch.tensor(1, device=home), 2), x[0].long().abs()
    assert_close(compiled(f)(*inputs), f(*inputs), equal_nan=True)


def test_distributions_have_pytorchs_quantiles(home):
    def f(x):
        draws = x.clone().exponential_(2), x.clone().cauchy_(1, 0.5), x.clone().geometric_(0.3)
        return torch.stack([*draws, torch.randint_like(x, 2, 5)])

    x, shares = torch.empty(100_000, device=home), torch.tensor([0.2, 0.45, 0.8], device=home)
    assert_close(compiled(f)(x).quantile(shares, 1), f(x).quantile(shares, 1), rtol=0, atol=0.04)


def test_graph_breaks_pass_gradients(home):
    def f(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y * x

    assert_trains_alike(f, [torch.rand(5, device=home)], [-torch.rand(5, device=home)])


@torch.library.custom_op("parigrad_tests::reversed", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reversed_rows.register_fake(torch.empty_like)


def test_an_op_without_a_rule_runs_in_pytorch_and_is_counted_and_listed(home):
    def f(x):
        return reversed_rows(x.exp()).t() * x.sum()

    ours, x = compiled(f), torch.randn(3, 4, device=home)
    with pytest.warns(FallbackWarning, match="parigrad_tests.reversed.default: there is no rule"):
        assert_close([ours(x), ours(-x)], [f(x), f(-x)])
    assert fallbacks == {"parigrad_tests.reversed.default": 2}


def test_a_form_that_a_rule_refuses_runs_in_pytorch(home):
    with pytest.warns(FallbackWarning, match="scale_grad_by_freq"):
        assert_trains_alike(nn.Embedding(5, 3, scale_grad_by_freq=True).to(home), [torch.tensor([1, 1, 4]).to(home)])


def test_an_index_out_of_range_raises(home):
    with pytest.raises(IndexError):
        compiled(F.embedding)(torch.tensor([7], device=home), torch.ones(3, 2, device=home))


@pytest.mark.parametrize(
    "f",
    [
        F.nll_loss,
        lambda x, index: x.index_select(1, index),
        lambda x, index: x.index_add(1, index, x),
        lambda x, index: x.scatter_add(1, index.expand(2, 2), x),
    ],
)
def test_a_negative_index_raises_where_pytorch_does_not_count_from_the_end(home, f):
    x = torch.randn(2, 2, device=home)
    with pytest.raises(IndexError, match="-1"):
        compiled(f)(x, torch.tensor([0, -1], device=home))
    assert_trains_alike(f, [x, torch.tensor([1, 1], device=home)])


def test_a_large_scale_does_not_overflow_a_half_tensor(home):
    f, x = compiled(lambda x, scale: (x * scale, x * 1e4 / scale)), torch.tensor([0, 1e-3, -0.25], device=home).half()
    for scale in (torch.tensor(65536.0), 0.5, 7e4, 1e5):  # A float that changes becomes a tensor.
        assert_close(f(x, scale), (x * scale, x * 1e4 / scale))


def test_a_number_is_compared_in_the_tensors_dtype(home):
    def f(x, pixels):
        return x == -1e9, x < 1e-9, pixels == -1, pixels < 300

    inputs = torch.tensor([-torch.inf, 0, 1]).to(home, torch.half), torch.tensor([0, 200, 255]).to(home, torch.uint8)
    assert_close(compiled(f)(*inputs), f(*inputs))


def test_integers_become_pytorchs_default_float(home):
    def f(x):
        return x / 3, x * 0.1, x.sqrt()

    x = torch.tensor([2, 2**24 + 1], device=home)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(compiled(f)(x), f(x), rtol=1e-14, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(4, 3))

    def forward(self, x):
        scores = (x @ self.keys.t().clone()).tanh()
        self.keys[:2] = x.detach()
        return scores


def test_gradients_use_the_old_values_of_what_the_forward_pass_overwrites(home):
    def overwriting(x):
        return (x + 1).sin() + x.relu_()

    x, ours = torch.randn(2, 2, 3, device=home), compiled(overwriting)
    assert_trains_alike(Queue().to(home), [x[0]], [x[1]])
    assert_close(*(results_and_gradients(lambda x, f=f: f(x * 1), [x]) for f in (ours, overwriting)))


def test_a_checkpointed_block_keeps_its_draws(home):
    f = compiled(lambda x: checkpoint(lambda x: x.exp() * torch.rand_like(x).sqrt(), x, use_reentrant=False))
    x = torch.randn(20, device=home, requires_grad=True)
    assert_close(out := f(x), torch.autograd.grad(out.sum(), x)[0])


def test_cross_entropy_of_one_example_is_captured_whole(home):
    inputs = torch.randn(5, device=home), torch.tensor(2, device=home)
    assert_trains_alike(lambda x, target: F.cross_entropy(x, target), inputs, dynamic=True, fullgraph=True)


def test_a_write_to_a_tensor_that_we_cannot_hold_is_left_to_pytorch():
    with pytest.warns(FallbackWarning, match="it runs on meta"):
        assert compiled(lambda x: x.add_(1) * 2)(torch.ones(3, device="meta")).is_meta


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="does not take the option 'fast'"):
        compiled(torch.sin, options={"fast": True})(torch.ones(2))


def test_work_is_in_order_with_a_side_stream(home):
    if home != "cuda":
        pytest.skip("only cuda has streams")
    f, x = compiled(lambda x, scale: x * scale), torch.zeros(1 << 20, device=home)
    f(x, torch.tensor(2.0))
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2, 3):
            torch.cuda._sleep(LONG_WAIT)
            out = f(x.fill_(value), torch.tensor(2.0))
            x.zero_()
            assert out.eq(2 * value).all()


def test_a_loop_on_the_gpu_runs_ahead_and_stays_right(home):
    if home != "cuda":
        pytest.skip("only cuda has streams")
    model = nn.Sequential(*[x for _ in range(6) for x in (nn.Linear(64, 64), nn.LayerNorm(64))]).to(home)
    ours, batches = compiled(model), torch.randn(20, 32, 64, device=home)
    expected = [results_and_gradients(model, [x], model.parameters()) for x in batches]
    for _ in range(2):
        assert_close([results_and_gradients(ours, [x], model.parameters()) for x in batches], expected, **CLOSE)
    torch.cuda._sleep(5 * LONG_WAIT)
    ours(batches[0].detach().requires_grad_())
    assert not torch.cuda.current_stream().query()


def test_a_later_bad_index_on_the_gpu_fails_as_in_pytorch(home):
    if home != "cuda":
        pytest.skip("the cpu raises at once")
    code = (
        "import torch; from parigrad.frontends.torch.backend import compile_graph\n"
        "f, table = torch.compile(torch.nn.functional.embedding, backend=compile_graph), torch.ones(3, 2).cuda()\n"
        "for row in (1, 7): print(f(torch.tensor([row]).cuda(), table).sum().item())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "2.0\n" and "an index is out of range" in done.stderr
