"""`pg.from_torch` against the module that it converts."""

import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import parigrad as pg
from parigrad.frontends.torch.exporting import Exporter
from scripts import torch_architectures
from scripts.small_models import small_model


class Calls(nn.Module):
    """`function(self, ...)`, with these members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def ours(tensor):
    return pg.asarray(tensor.detach().numpy())


def assert_same(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def assert_same_gradients(converted, original, x):
    original.zero_grad()
    original(x).square().sum().backward()
    grads = pg.grad(lambda model: (model(ours(x)) ** 2).sum())(converted)
    assert grads.keys() == {name for name, p in original.named_parameters() if p.requires_grad}
    for name, grad in grads.items():
        assert_same(grad, original.get_parameter(name).grad)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def exports(monkeypatch):
    """The shapes for which a graph was exported."""
    seen, export = [], Exporter._export
    monkeypatch.setattr(Exporter, "_export", lambda *args: seen.append(args[2]) or export(*args))
    return seen


@pytest.mark.parametrize(("name", "route"), [("bert", "from_torch"), ("mixtral", "from_torch"), ("mixtral", "compile")])
def test_architectures_match_in_outputs_and_gradients_at_three_sizes(name, route):
    torch_architectures.compare(*small_model(name), route)


def test_the_comparison_notices_work_that_dynamo_leaves_out():
    original = Calls(torch.compiler.disable(lambda self, x: self.layer(x)), layer=nn.Linear(2, 2))
    with pytest.raises(AssertionError, match="Dynamo left Addmm"):
        torch_architectures.compare(original, [{"x": torch.ones(3, 2)}], "compile")


def test_one_graph_serves_many_sizes_and_a_guard_that_fails_exports_again(exports):
    original = Calls(lambda self, x, y: (x + y) * (2 if x.shape[1] > 6 else 3) / x.shape[0] + x.shape[1] % 2)
    converted = pg.from_torch(original, torch.ones(2, 4), torch.ones(4))
    compiled = pg.compile(converted, dynamic=True)
    for rows, columns, other, count in [(3, 5, 5, 1), (4, 6, 6, 1), (4, 7, 7, 2), (1, 4, 4, 3), (3, 5, 1, 4)]:
        x, y = torch.randn(rows, columns), torch.randn(other)
        assert_same(compiled(ours(x), ours(y)), original(x, y))
        assert_same(converted(ours(x), ours(y)), original(x, y))
        assert len(exports) == count
    with pytest.raises(pg.TraceError, match="cannot trace Calls"):
        converted(pg.ones((2, 4)), pg.ones(3))


def test_a_compiled_call_is_replayed_at_new_sizes(monkeypatch):
    original = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    compiled, runs, exported = pg.compile(pg.from_torch(original, torch.ones(2, 3, 8))), [], Exporter.exported
    monkeypatch.setattr(Exporter, "exported", lambda *args: runs.append(1) or exported(*args))
    for length in range(3, 12):
        x = torch.randn(2, length, 8)
        assert_same(compiled(ours(x)), original(x))
    assert len(runs) <= 3


def test_other_arguments_select_other_graphs():
    original = Calls(lambda self, x, scale=1, bias=None: {"y": x * scale if bias is None else x + bias["b"]})
    converted, x = pg.from_torch(original, torch.ones(3)), torch.arange(3)
    assert_same(converted(ours(x), scale=2)["y"], x * 2)
    assert_same(converted(ours(x), scale=2.0)["y"], x * 2.0)
    assert_same(converted(x.numpy(), bias={"b": ours(x)})["y"], x + x)


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_batch_norm_updates_its_buffers_in_training_only(wrap):
    original = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    converted = pg.from_torch(original, torch.ones(2, 2, 6, 6))
    call = wrap(converted)
    for training in (True, True, False, True):
        x = torch.randn(2, 2, 6, 6)
        converted.train(training)
        assert_same(call(ours(x)), original.train(training)(x))
        for name, tensor in original.state_dict().items():
            assert_same(converted.state_dict()[name], tensor)


def test_a_buffer_that_is_assigned_keeps_its_new_value():
    def forward(self, x):
        old, self.total = self.total, self.total + x.sum(0)
        self.steps += 1
        return old * self.steps + self.total

    original = Calls(forward, total=nn.Buffer(torch.ones(2)), steps=nn.Buffer(torch.tensor(0)))
    converted = pg.from_torch(original, torch.ones(3, 2))
    for call in (converted, *[pg.compile(converted)] * 3):
        x = torch.randn(3, 2)
        assert_same(call(ours(x)), original(x))


def test_dropout_follows_the_mode_and_draws_anew():
    converted, x = pg.from_torch(nn.Sequential(nn.Dropout(0.25)).eval(), torch.ones(4000)), pg.ones(4000)
    compiled = pg.compile(converted)
    assert (compiled(x) == 1).all()
    converted.train()
    first, second = compiled(x).numpy(), compiled(x).numpy()
    assert set(first) == {0, np.float32(4 / 3)} and 0.2 < (first == 0).mean() < 0.3 and (first != second).any()


def test_training_keeps_ties_and_frozen_weights_and_loads_back():
    original = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9))
    original[2].weight = original[0].weight
    original[1].bias.requires_grad_(False)
    original.register_buffer("scratch", torch.ones(1), persistent=False)
    tokens, before = torch.arange(9), copy.deepcopy(original.state_dict())
    converted = pg.from_torch(original, tokens)
    assert_same_gradients(converted, original, tokens)
    trainer = pg.Trainer(converted, lambda model, x: pg.nn.functional.cross_entropy(model(x), x), lr=0.1)
    for _ in range(3):
        trainer.step(ours(tokens))
    torch.testing.assert_close(original.state_dict(), before)
    original.load_state_dict({name: torch.from_dlpack(x) for name, x in converted.state_dict().items()})
    assert torch.equal(original[1].bias, before["1.bias"]) and not torch.equal(original[0].weight, before["0.weight"])
    assert_same(converted(ours(tokens)), original(tokens))


WRITES = {
    "no_grad": torch.no_grad()(lambda self, y: y.round_()),
    "item": torch.no_grad()(lambda self, y: y.__setitem__((slice(None), 0), y[:, 1] * 2)),
    "view": torch.no_grad()(lambda self, y: y[1:].mT.mul_(3)),
    "inplace": torch.no_grad()(lambda self, y: F.relu(y, inplace=True)),
    "detach_": lambda self, y: y.detach_().add_(self.first.bias + self.first.weight[0]),
    "detach": lambda self, y: y[1:].detach()[:, :2].mul_(y[1:, 2:]),
    "data": lambda self, y: y.data.clamp_(-0.1, 0.1),
    "parameter": lambda self, y: self.last.weight.data.clamp_(-0.1, 0.1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_autograd_does_not_see_changes_values_but_not_the_path_of_the_gradient(write):
    def forward(self, x):
        WRITES[write](self, y := self.first(x))
        return self.last(y)

    original, x = Calls(forward, first=nn.Linear(3, 3), last=nn.Linear(3, 2)), torch.randn(4, 3)
    assert_same_gradients(pg.from_torch(original, x), original, x)


def test_a_parameter_that_is_written_into_a_frozen_result_keeps_its_gradient():
    def forward(self, x):
        y = self.freeze(x * self.token)
        y[1] = self.token
        return y

    x, token = torch.randn(4, 3), nn.Parameter(torch.randn(3))
    original = Calls(forward, freeze=torch.no_grad()(torch.sin), token=token)
    assert_same_gradients(pg.from_torch(original, x), original, x)
    with pytest.raises(pg.TraceError, match="written into a detached tensor"):
        pg.from_torch(Calls(forward, freeze=lambda x: x.detach(), token=token), x)


def test_a_layer_that_forward_freezes_for_one_use_has_only_the_gradient_of_the_other():
    def forward(self, x):
        y = self.layer.requires_grad_(False)(x * self.scale)
        for parameter in self.layer.parameters():
            parameter.requires_grad = True
        return y + self.layer(x).sin()

    original, x = Calls(forward, layer=nn.Linear(3, 3), scale=nn.Parameter(torch.ones(3))), torch.randn(4, 3)
    assert_same_gradients(pg.from_torch(original, x), original, x)


def test_torch_cond_chooses_at_each_compiled_call():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * y.detach(), lambda y: y * 2, (self.layer(x),))

    original, x = Calls(forward, layer=nn.Linear(3, 3)), torch.rand(4, 3)
    compiled = pg.compile(pg.from_torch(original, x))
    y = original.layer(x)
    assert_same(compiled(ours(x)), y.sin() * y)
    assert_same(compiled(ours(-x)), original.layer(-x) * 2)


def test_unique_values_are_counted_at_each_compiled_call():
    original = Calls(lambda self, x: torch.unique(x, return_inverse=True, return_counts=True))
    compiled = pg.compile(pg.from_torch(original, x := torch.arange(12).reshape(3, 4)))
    for n in (5, 3, 4):
        for actual, expected in zip(compiled(ours(x % n)), original(x % n), strict=True):
            assert_same(actual, expected)


def test_no_gradient_passes_detach_data_or_no_grad():
    def forward(self, x):
        y = self.layer(x)
        with torch.no_grad():
            scale = y.exp()
        return y * scale + y.detach().sin() + y.data.cos() * self.held[0].sum()

    layer = nn.Linear(3, 3)
    original, x = Calls(forward, layer=layer, held=[layer.bias]), torch.randn(2, 3)
    assert_same_gradients(pg.from_torch(original, x), original, x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad / grad.shape[0])


class Unusual(torch.autograd.Function):
    """Its gradients are not the derivatives, one is broadcast, and its backward writes to a saved result."""

    @staticmethod
    def forward(x, bias, scale):
        return (x + bias).exp(), x.argmax(1), x.round() * scale

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.scale = inputs[2]
        ctx.save_for_backward(inputs[0], outputs[0])

    @staticmethod
    def backward(ctx, first, _, third):
        x, y = ctx.saved_tensors
        return third * ctx.scale * (x > 0), y.clone().mul_(first).add_(1), None


def _unusual(self, x):
    first, _, third = Unusual.apply(self.layer(x), self.layer.bias, 3)
    return first + third


_reversed = Reversed.apply
OWN_BACKWARDS = {
    "reversed": lambda self, x: _reversed(self.layer(_reversed(self.layer(x)) + 1)).sin(),
    "unusual": _unusual,
    "no_grad": lambda self, x: self.layer(x) * torch.no_grad()(_reversed)(self.layer(x)),
    "checkpoint": lambda self, x: torch.utils.checkpoint.checkpoint(self.layer, self.layer(x), use_reentrant=True),
}


@pytest.mark.parametrize("forward", OWN_BACKWARDS.values(), ids=OWN_BACKWARDS)
def test_an_autograd_function_keeps_its_own_backward(forward, exports):
    original = Calls(forward, layer=nn.Linear(3, 3))
    converted = pg.from_torch(original, torch.ones(2, 3))
    compiled = pg.compile(pg.grad(lambda model, x: (model(x) ** 2).sum()), dynamic=True)
    for x in (torch.randn(2, 3), torch.randn(5, 3)):
        assert_same(converted(x), original(x))
        assert_same_gradients(converted, original, x)
        assert_same(compiled(converted, ours(x))["layer.weight"], original.layer.weight.grad)
    assert len(exports) == 1


def test_a_backward_that_cannot_be_traced_or_differentiated_is_refused_when_it_is_needed():
    class Branching(Reversed):
        backward = staticmethod(lambda ctx, grad: grad if grad.sum() > 0 else -grad)

    converted = pg.from_torch(Calls(lambda self, x: Branching.apply(x)), x := pg.ones(3))
    assert converted(x).tolist() == [1, 1, 1]
    with pytest.raises(pg.TraceError, match="backward of Branching"):
        pg.grad(lambda x: converted(x).sum())(x)
    converted = pg.from_torch(Calls(lambda self, x: Reversed.apply(x).sum()), x)
    with pytest.raises(pg.TraceError, match="no derivative"):
        pg.grad(lambda x: pg.grad(converted)(x).sum())(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
    ids=["lstm", "gru", "rnn"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_one_graph_serves_a_recurrent_layer_at_every_length(build, exports):
    def forward(self, x):
        outputs, state = self.layer(x)
        return self.layer(x, state)[0] + outputs

    original = Calls(forward, layer=build())
    compiled = pg.compile(converted := pg.from_torch(original, torch.ones(2, 4, 3)))
    for x in (torch.randn(2, 4, 3), torch.randn(5, 7, 3), torch.randn(3, 6, 3)):
        assert_same(compiled(ours(x)), original(x))
    assert_same_gradients(converted, original, x)
    assert len(exports) == 1


def test_sizes_with_ever_longer_formulas_are_fixed(exports):
    def forward(self, x):
        for window in (7, 5, 7, 5, 7, 5, 7, 5):
            x = F.pad(x, (0, (window - x.shape[1] % window) % window)).reshape(x.shape[0], -1, window)
            x = x.flip(2).flatten(1)[:, 1:]
        return x

    converted = pg.from_torch(Calls(forward), torch.ones(2, 30))
    for x, count in [(torch.randn(3, 30), 1), (torch.randn(3, 41), 2)]:
        assert_same(converted(x), forward(None, x))
        assert len(exports) == count


def test_changes_to_arguments_reach_the_callers_own():
    def forward(self, state, count):
        state["seen"].append(state["seen"][-1] * 2)
        count += 1
        return state

    state, count = {"seen": [pg.ones(2)]}, torch.zeros(2)
    converted = pg.from_torch(Calls(forward), state, count)
    assert converted(state, count) is converted(state, count.numpy()) is state
    assert ([x.tolist() for x in state["seen"]], count.tolist()) == ([[1, 1], [2, 2], [4, 4]], [2, 2])


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_results_keep_their_classes_and_a_cache_can_be_passed_back(exports):
    original, _ = small_model("llama")
    original.config.use_cache, tokens = True, torch.randint(9, (2, 5))
    converted, expected = pg.from_torch(original, tokens), original(tokens)
    for result in (converted(ours(tokens)), pg.compile(converted)(ours(tokens))):
        assert type(result) is type(expected) and result.hidden_states is None
        for hidden in (result[0], result["last_hidden_state"], result.last_hidden_state):
            assert_same(hidden, expected[0])
        assert_same(result.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)
    for token in torch.randint(9, (3, 2, 1)):
        actual = converted(ours(token), past_key_values=result.past_key_values)
        assert_same(actual[0], original(token, past_key_values=expected.past_key_values)[0])
        assert actual.past_key_values is result.past_key_values
    assert len(exports) == 2


def test_a_write_to_an_input_reaches_it_and_results_alias_nothing():
    original = Calls(lambda self, x: (x.mul_(2).max(0), self.w, x.shape), w=nn.Parameter(torch.ones(2)))
    converted, x = pg.from_torch(original, torch.ones(3)), pg.asarray([1.0, 3.0, 2.0, 0.0])
    best, weight, shape = converted(x)
    weight += 1
    assert (x.tolist(), best.values.item(), best.indices.item(), shape) == ([2, 6, 4, 0], 6, 1, (4,))
    assert converted.w.tolist() == [1, 1]


def test_transforms_casts_and_exact_mode_apply():
    original, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Softmax(-1)), torch.randn(3, 2, 4)
    converted = pg.from_torch(original, x[0])
    assert_same(pg.vmap(converted)(ours(x)), original(x))
    assert_same(pg.jacfwd(converted)(ours(x[0])), torch.func.jacrev(original)(x[0]))
    with pg.exact():
        assert_same(pg.checkpoint(converted)(ours(x[0])), original(x[0]))
    assert_same(converted.to(pg.float64)(ours(x.double())), original.double()(x.double()))


def test_a_saved_graph_runs_without_pytorch(tmp_path):
    original = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    converted, graph, x = pg.from_torch(original, torch.ones(2, 3, 8)), pg.Graph(), torch.randn(3, 5, 8)
    graph.set_outputs(converted(graph.input("x", ("batch", "length", 8))))
    graph.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", x.numpy())
    code = (
        "import sys; sys.modules['torch'] = None; import numpy as np, parigrad as pg;"
        "np.save('y.npy', pg.Session().compile(pg.Graph.load('model')).run(x=np.load('x.npy'))[0].numpy())"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same(pg.asarray(np.load(tmp_path / "y.npy")), original(x))


def test_a_graph_takes_a_batch_of_one_unless_the_model_treats_it_apart():
    def run(function):
        graph = pg.Graph()
        graph.set_outputs(pg.from_torch(Calls(function), torch.ones(2, 3))(graph.input("x", ("batch", 3))))
        return pg.Session().compile(graph).run(x=np.ones((1, 3), np.float32))[0].tolist()

    assert run(lambda self, x: x.flatten() * x.shape[0]) == [1, 1, 1]
    for function in (lambda self, x: x.squeeze(), lambda self, x: x if x.shape[0] > 1 else -x):
        with pytest.raises(pg.ShapeError, match="batch"):
            run(function)


def test_a_check_on_values_is_made_at_each_call():
    converted = pg.from_torch(Calls(lambda self, x: torch._check_tensor_all(x > 0) or x * 2), x := pg.ones(2))
    for call in (converted, pg.compile(converted)):
        assert call(x).tolist() == [2, 2]
        with pytest.raises(pg.Error, match="check"):
            call(-x).tolist()


def test_layers_stay_whole():
    def forward(self, x, labels):
        heads = F.layer_norm(x, (4,))
        return F.cross_entropy(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0, 0], labels)

    from parigrad.tracing.to_graph import trace_to_graph

    converted = pg.from_torch(Calls(forward), *(inputs := (pg.ones((1, 2, 3, 4)), pg.zeros(3, pg.int64))))
    listing = str(trace_to_graph(converted, *inputs).closed())
    assert all(f" {op}(" in listing for op in ("norm", "attention", "cross_entropy"))


def _counts(self, x):
    self.calls += 1
    return x * self.calls


def _remembers(self, x):
    self.total = self.total + x
    return self.total


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x.igammac(x) + x.igamma(x), "aten.igamma.default, aten.igammac.default"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot trace"),
        (lambda self, x: x * random.random(), "random generator"),
        (_counts, "assigns to calls"),
        (lambda self, x: self.seen.append(x) or sum(self.seen), r"assigns to seen\[0\]"),
        (lambda self, x: setattr(self.total, "data", x) or x, "assignment to .data"),
        (lambda self, x: self.register_buffer("new", x) or x, "replaces new"),
        (lambda self, x: torch.manual_seed(0) and torch.rand_like(x), "seeds"),
        (_remembers, "assigns to total"),
        (lambda self, x: self.total.add_(x) * 2, "writes to|cannot trace"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(forward, message):
    with pytest.raises(pg.Error, match=message):
        pg.from_torch(Calls(forward, calls=0, seen=[], total=torch.zeros(3)), torch.ones(3))


def test_parts_cannot_be_replaced_or_called_alone():
    converted = pg.from_torch(Calls(lambda self, x: self.head(x), head=nn.Linear(2, 2)), x := pg.ones((3, 2)))
    with pytest.raises(pg.StateError, match="alone"):
        converted.head(x)
    converted.head = pg.nn.Identity()
    with pytest.raises(pg.StateError, match="head was replaced"):
        converted(x)


def test_the_originals_own_train_decides_the_modes():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            return super().train(mode)[0].eval()

    class Merging(nn.Sequential):
        def train(self, mode=True):
            self.merged = not mode

    converted = pg.from_torch(FrozenNorm(nn.BatchNorm1d(2), nn.Dropout()), x := torch.ones(3, 2)).train()
    assert [child.training for child in converted.children()] == [False, True]
    with pytest.raises(pg.StateError, match="merged"):
        pg.from_torch(Merging(nn.ReLU()), x).eval()


def test_types_promote_as_in_pytorch():
    def forward(self, *xs):
        operands = [*xs, *(x[1] for x in xs), True, 3, 2.5]
        return [f(a, b) for f in (torch.mul, torch.div, torch.lt) for a in xs for b in operands]

    xs = [torch.tensor([1, 3, 100]).to(dtype) for dtype in (torch.uint8, torch.int32, torch.half, torch.double)]
    for actual, expected in zip(pg.from_torch(Calls(forward), *xs)(*xs), forward(None, *xs), strict=True):
        torch.testing.assert_close(torch.from_dlpack(actual.to("cpu")), expected)


def test_the_manuals_example_trains_the_original():
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    names = {}
    exec(page.partition("## `pg.from_torch`")[2].split("```")[1].removeprefix("py"), names)
    model, original, tokens = names["model"].eval(), names["original"].eval(), names["tokens"]
    assert_same(model(tokens).logits, original(torch.from_dlpack(tokens.to("cpu"))).logits)


def test_layer_drop_converts_only_when_it_is_off():
    def forward(self, x):
        return x if torch.rand([]) < self.rate else x * 2

    assert pg.from_torch(Calls(forward, rate=0.0), x := pg.ones(2))(x).tolist() == [2, 2]
    with pytest.raises(pg.TraceError, match="layerdrop=0"):
        pg.from_torch(Calls(forward, rate=0.1), x)


def _assigns(x):
    y = x.clone()
    y[1:, ::2] += 1
    y[:, 0] = x[:, 1]
    y[x > 1] = 0.5
    return y


INDEX = torch.tensor([[0, 2, 2], [1, 0, 1]])
OPS = {
    "cummax": lambda x: (*x.round().cummax(1), *x.cummin(0)),
    "sort": lambda x: (*x.round().sort(dim=1, descending=True, stable=True), *x.topk(2, largest=False), *x.min(1)),
    "scatter": lambda x: (
        x.gather(1, INDEX),
        x.scatter_add(1, INDEX, x[:2, :3]),
        *(x.scatter_reduce(1, INDEX, x[:2, :3] * 2, how, include_self=False) for how in ("amax", "mean")),
        x.masked_scatter(x > 0, x * 3),
    ),
    "assignment": lambda x: (_assigns(x),),
    "counts": lambda x: (torch.histc(x.detach(), 4, -1, 1), torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0]))),
    "division": lambda x: [
        torch.div(y, -3, rounding_mode=m) for y in (x * 9, (x * 9).int()) for m in ("trunc", "floor")
    ],
    "fourier": lambda x: (
        torch.fft.irfft(torch.fft.rfft(x) * 1j, norm="ortho"),
        torch.fft.ifft2(torch.fft.fft(x)).real,
    ),
    "windows": lambda x: (x.unfold(1, 3, 2), F.pad(x, (2, -1)), F.pad(x, (1, 2), "reflect"), x.roll(2, 1)),
    "images": lambda x: (
        F.interpolate(x[None, None], scale_factor=1.5, mode="bicubic"),
        F.grid_sample(x[None, None], x[:2, :4].reshape(1, 2, 2, 2), align_corners=False),
        F.avg_pool2d(x[None], 2, ceil_mode=True),
        F.conv_transpose1d(x, x[:, None, :3], stride=2),
    ),
    "sizes from values": lambda x: (x[x > 0], x.nonzero(), x.repeat_interleave((x[:, 0] > 0) + 1, dim=0)),
}


@pytest.mark.parametrize("function", OPS.values(), ids=OPS)
def test_ops_match_in_values_and_gradients(function):
    x = torch.randn(3, 7, requires_grad=True)
    converted, expected = pg.from_torch(Calls(lambda self, x: function(x)), x), function(x)
    for actual, wanted in zip(converted(x), expected, strict=True):
        assert_same(actual, wanted)
    if smooth := [n for n, y in enumerate(expected) if y.requires_grad]:
        sum(expected[n].sin().sum() for n in smooth).backward()
        assert_same(pg.grad(lambda x: sum(pg.sin(converted(x)[n]).sum() for n in smooth))(ours(x)), x.grad)


class Clamped(nn.Module):
    def __init__(self, is_first_call_special):
        super().__init__()
        self.window, self.is_first_call_special = 9, is_first_call_special

    def forward(self, x):
        scale = self.window if self.is_first_call_special else 1
        self.window = min(self.window, x.shape[0])
        return x[: self.window] * self.window * scale


def test_a_number_that_the_first_call_settles_is_kept_unless_that_call_differs():
    original = Clamped(False)
    model = pg.from_torch(original, torch.ones(4))
    for x in (torch.arange(4.0), torch.arange(6.0)):
        assert model(x).tolist() == original(x).tolist()
    with pytest.raises(pg.TraceError, match="assigns to window"):
        model(torch.ones(3))
    with pytest.raises(pg.TraceError, match="assigns to window"):
        pg.from_torch(Clamped(True), torch.ones(4))
