"""`Graph` and `Session`, as their users meet them."""

import gc
import weakref

import numpy as np
import pytest
from op_table import assert_matches, cases

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.core.dtypes import ALL_DTYPES, is_float
from parigrad.graph.op import OPS
from parigrad.library.factorizations.op import FACTORIZATIONS
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss
from parigrad.ops.complex import ON_PAIRS

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def deploy(tmp_path):
    """Sets the outputs, and compiles what comes back from a file."""

    def compiled(graph, *outputs, device=None):
        graph.set_outputs(*outputs)
        graph.save(tmp_path / "graph")
        return pg.Session(device).compile(pg.Graph.load(tmp_path / "graph"))

    return compiled


@pytest.fixture
def affine(deploy):
    g = pg.Graph("affine")
    return deploy(g, g.input("x", (2, 4)) * g.param("scale", (4,)) + 1)


def test_every_op_can_be_stored_or_written_in_ops_that_can():
    left = {name for name, op in OPS.items() if not op.is_stored and op.decomposition is None}
    assert left == {"data", "placeholder", "transfer", "on_pairs"}


@pytest.mark.parametrize(
    "case", cases(lambda case: case.dtype is case.op.dtypes[0] and case.op is not ON_PAIRS), ids=str
)
def test_op_survives_a_file_with_its_derivative(case, deploy):
    g, values = pg.Graph(), {f"x{number}": x for number, x in enumerate(case.inputs())}
    inputs = [g.input(name, x.shape, x.dtype) for name, x in values.items()]
    outputs = case.apply(*inputs)
    for actual, expected in zip(
        deploy(g, *outputs, device="cpu").run(**values), case.reference(*values.values()), strict=True
    ):
        assert_matches(actual, expected, case.accuracy)
    if is_float(inputs[0].dtype) and (case.sample.smooth or case.op not in FACTORIZATIONS):  # qr has no derivative.
        results, pullback = pg.vjp(lambda x: case.apply(x, *inputs[1:]), inputs[0])
        assert deploy(g, *pullback(results), device="cpu").device == "cpu"


def test_a_long_scan_stays_one_loop_with_its_derivative(device, deploy, tmp_path):
    def total(rate, xs):
        return pg.scan(lambda total, x: (total + rate * x, total), 0.0, xs)[0]

    g = pg.Graph()
    exe = deploy(g, *pg.value_and_grad(total)(g.input("rate", ()), g.input("xs", 500)))
    assert [x.item() for x in exe.run(rate=np.float32(2), xs=np.arange(500, dtype=np.float32))] == [249500, 124750]
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 10_000


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_inputs_parameters_and_stored_arrays_take_any_dtype(device, deploy, dtype):
    a, b, c = (np.array(row).astype(dtype) for row in ([1, 0, 3], [0, 5, 7], [9, 1, 0]))
    g = pg.Graph()
    exe = deploy(g, pg.stack([g.input("a", 3, dtype), g.param("b", 3, dtype), pg.asarray(c), pg.ones(3, dtype)]))
    exe.set_param("b", b)
    (out,) = exe.run(a=a)
    assert (out.dtype, out.device) == (dtype, device)
    assert out.numpy().tobytes() == np.stack([a, b, c, np.ones(3, dtype)]).tobytes()


@pytest.mark.sampled(0)
def test_a_model_and_its_gradients_built_on_one_device_run_on_another(device, deploy):
    tokens = np.arange(16).reshape(2, 8) % 11
    with pg.default_device("cpu"):
        model, g = GPT(GPTConfig(1, 16, 2, 8, 11)), pg.Graph("gpt")
        ids = g.input("ids", (2, 8), pg.int64)
        loss, grads = pg.value_and_grad(next_token_loss)(model, ids, ids)
        exe = deploy(g, loss, *grads.values(), device=device)
        loss, grads = pg.value_and_grad(next_token_loss)(model, pg.asarray(tokens), pg.asarray(tokens))
        outputs = exe.run(ids=pg.asarray(tokens))
    for actual, expected in zip(outputs, [loss, *grads.values()], strict=True):
        assert actual.device == device
        assert_matches(actual, expected.numpy().astype(np.float64), "accumulated")


def test_the_file_does_not_depend_on_the_device_that_built_it(device, tmp_path):
    for place in ("cpu", device):
        with pg.default_device(place):
            g = pg.Graph()
            g.set_outputs((F.softmax(g.input("x", (2, 4)) @ pg.asarray(X).T) + pg.sin(pg.arange(2))).to("cpu"))
            g.save(tmp_path / place)
    first, second = (pg.Graph.load(tmp_path / place)._finished() for place in ("cpu", device))
    assert first.entries == second.entries
    np.testing.assert_equal(first.arrays, second.arrays)


def test_weights_are_stored_once_as_they_were_at_set_outputs(deploy, tmp_path):
    g = pg.Graph()
    x = g.input("x", (2, 4))
    layer = nn.Linear(4, 4)
    exe = deploy(g, layer(layer(x)))
    expected = layer(layer(pg.asarray(X))).numpy()
    layer.weight += 1
    for compiled in (exe, pg.Session().compile(g)):
        assert_matches(compiled.run(x=X)[0], expected.astype(np.float64), "accumulated")
    assert len(pg.load(tmp_path / "graph")) == 2


def test_outputs_may_be_inputs_constants_empty_or_repeated(device, deploy):
    g = pg.Graph()
    x, _ = g.input("self", (2, 4)), g.input("unused", ())
    outputs = deploy(g, x, x, pg.asarray(2.0), pg.arange(3), x[:0], pg.asarray(X[:0])).run(self=X, unused=1)
    assert [out.tolist() for out in outputs] == [X.tolist(), X.tolist(), 2, [0, 1, 2], [], []]


def test_a_parameter_is_a_snapshot_that_can_be_replaced_without_compiling(affine):
    scale = pg.ones(4)
    affine.set_param("scale", scale)
    scale += 1
    (first,), compiled = affine.run(x=X), pg.stats().kernels_compiled
    affine.set_param("scale", [2, 2, 2, 2])
    with pg.autocast(pg.bfloat16):
        (second,) = affine.run(x=X)
    np.testing.assert_array_equal([first, second], [X + 1, X * 2 + 1])
    assert pg.stats().kernels_compiled == compiled


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, ValueError, r"missing input 'x' \(float32\[2,4\]\)"),
        ({"x": X}, RuntimeError, "missing parameter 'scale'.*set_param"),
        ({"x": X, "y": X}, ValueError, "no input 'y'. Use one of: 'x'"),
        ({"x": X, "scale": X}, ValueError, "no input 'scale'. It is a parameter"),
        ({"x": X.T}, ValueError, r"input 'x' .* shape \(2, 4\), not \(4, 2\)"),
        ({"x": X.astype(np.float64)}, TypeError, "input 'x' .* float32, not float64"),
        ({"x": None}, TypeError, "input 'x'"),
        ({"x": [[1], [1, 2]]}, ValueError, "input 'x'"),
    ],
)
def test_a_bad_input_is_named(affine, inputs, error, message):
    with pytest.raises(error, match=message) as caught:
        affine.run(**inputs)
    assert isinstance(caught.value, pg.Error)


def test_inputs_may_come_in_a_dict(deploy):
    g = pg.Graph()
    exe = deploy(g, g.input("mapping", (2,)) - g.input("b", (2,)))
    assert exe.run({"mapping": [5, 7], "b": [1, 2]})[0].tolist() == [4, 5]
    assert exe.run({"b": [1, 2]}, mapping=[5, 7])[0].tolist() == [4, 5]
    with pytest.raises(pg.Error, match="input 'b' twice"):
        exe.run({"mapping": [5, 7], "b": [1, 2]}, b=[1, 2])


@pytest.mark.parametrize("arguments", [(X,), ([X],), (X, X), ({"x": X}, X)])
def test_inputs_without_names_are_refused(affine, arguments):
    with pytest.raises(pg.Error, match=r"by name.*run\({'x': ...}\)"):
        affine.run(*arguments)


def test_printing_a_placeholder_points_to_the_outputs():
    with pytest.raises(pg.TraceError, match="set_outputs") as caught:
        pg.debug_print("{x}", x=pg.Graph().input("x", (2,)) + 1)
    assert "pg.debug_print" not in str(caught.value)


@pytest.mark.parametrize(("name", "value"), [("shift", X[0]), ("x", X), ("scale", X), ("scale", np.arange(4))])
def test_a_bad_parameter_is_named(affine, name, value):
    with pytest.raises(pg.Error, match=f"parameter '{name}'"):
        affine.set_param(name, value)


def test_python_floats_are_not_rounded_into_an_integer_input(deploy):
    g = pg.Graph()
    exe = deploy(g, g.input("n", 1, pg.uint8) + 1)
    assert exe.run(n=[2])[0].tolist() == [3]
    for bad in ([2.5], [300]):
        with pytest.raises(pg.Error, match="input 'n'"):
            exe.run(n=bad)


def test_an_index_out_of_range_names_its_node(device, deploy):
    g = pg.Graph("lookup")
    exe = deploy(g, pg.asarray(X)[g.input("row", (), pg.int32)])
    with pytest.raises(IndexError, match="index 2 is out of range .* graph 'lookup', node"):
        exe.run(row=2)[0].numpy()
    assert exe.run(row=-1)[0].tolist() == X[1].tolist()


@pytest.mark.parametrize("noisy", [F.dropout, nn.Dropout(), lambda x: x + pg.random.normal(x.shape)])
def test_the_global_stream_is_refused_not_frozen(noisy):
    g = pg.Graph()
    with pytest.raises(pg.TraceError, match=r"test_graphs.py:\d+ draws from the global random stream"):
        g.set_outputs(noisy(g.input("x", (2, 4))))


def test_a_key_that_is_an_input_gives_that_keys_numbers(device, deploy):
    g = pg.Graph()
    exe = deploy(g, F.dropout(g.input("x", (2, 4)), key=g.input("key", 2, pg.uint32)))
    for key in map(pg.random.key, (1, 2)):
        assert exe.run(x=X, key=key)[0].tolist() == F.dropout(pg.asarray(X), key=key).tolist()


def test_draws_that_are_earlier_evaluated_or_keyed_are_stored(deploy):
    earlier, g = pg.random.normal(4), pg.Graph()
    key = pg.random.key(0)
    keyed, evaluated = pg.random.normal(4, key=key), pg.random.normal(4)
    pg.eval(evaluated)
    draws = [earlier, keyed, evaluated]
    assert [x.tolist() for x in deploy(g, *draws).run()] == [x.tolist() for x in draws]


def test_a_new_key_is_not_taken_for_the_global_stream(deploy):
    g = pg.Graph()
    _, keyed = pg.random.normal(4), pg.random.normal(4, key=pg.random.key(0))
    assert deploy(g, keyed).run()[0].tolist() == keyed.tolist()


def test_a_layer_that_nothing_holds_is_stored(deploy):
    pg.random.seed(0)
    expected = nn.Linear(4, 2)(pg.asarray(X)).numpy()
    pg.random.seed(0)
    g = pg.Graph()
    exe = deploy(g, nn.Linear(4, 2)(g.input("x", (2, 4))))
    assert_matches(exe.run(x=X)[0], expected.astype(np.float64), "accumulated")


def test_a_finished_graph_keeps_no_module_alive():
    g = pg.Graph()
    layer = nn.Linear(4, 2)
    g.set_outputs(layer(g.input("x", (2, 4))))
    references = weakref.ref(layer), weakref.ref(nn.Linear(4, 2))
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_misuse_of_a_graph_names_the_cure():
    g, other = pg.Graph("g"), pg.Graph("other")
    x = g.input("x", 3)
    for misuse, message in [
        (lambda: g.param("x", 3), "Use another name"),
        (lambda: pg.Session().compile(g), "Call set_outputs"),
        (lambda: pg.Session().compile("model.graph"), "Graph.load"),
        (lambda: g.set_outputs([x]), "output 0 is a list"),
        (lambda: g.set_outputs(x + other.input("y", 3)), "placeholder of graph 'other'"),
        (lambda: g.set_outputs(pg.broadcast_to(x, (1 << 41, 3))), r"node 1 \(broadcast, made at .*test_graphs.py"),
    ]:
        with pytest.raises(pg.Error, match=message):
            misuse()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_building_a_graph_in_training_mode_leaves_the_running_statistics(kind, device):
    norm, graph, x = kind(1, track_running_stats=True), pg.Graph(), np.array([[[1, 3]]], np.float32)
    out = norm(graph.input("x", x.shape) * 1)
    assert (norm.running_mean.item(), norm.running_var.item(), norm.num_batches_tracked.item()) == (0, 1, 0)
    norm(pg.asarray(x))
    graph.set_outputs(out)
    assert norm.running_mean.item() == pytest.approx(0.2)
    np.testing.assert_allclose(pg.Session().compile(graph).run(x=x)[0], [[[-1, 1]]], rtol=1e-4)


def test_a_placeholder_that_is_read_or_compiled_names_its_graph_and_the_cure():
    x = pg.Graph("open").input("x", ())
    for misuse in (x.item, lambda: pg.compile(pg.exp)(x)):
        with pytest.raises(pg.TraceError, match="placeholder of graph 'open'.*plain functions.*set_outputs"):
            misuse()


def test_weights_drawn_in_place_or_given_to_an_older_module_are_stored(deploy):
    older, g = nn.Linear(2, 2), pg.Graph()
    layer, older.weight = nn.Linear(4, 2), pg.random.normal((2, 2))
    layer.weight[...] = pg.random.normal((2, 4))
    (out,) = deploy(g, older(layer(g.input("x", (2, 4))))).run(x=X)
    hidden = X.astype(np.float64) @ layer.weight.numpy().T + layer.bias.numpy()
    assert_matches(out, hidden @ older.weight.numpy().T + older.bias.numpy(), "accumulated")


def test_a_graph_that_is_dropped_unfinished_keeps_no_module_alive():
    g = pg.Graph()
    reference = weakref.ref(layer := nn.Linear(4, 2))
    layer(g.input("x", (2, 4)))
    del g, layer
    gc.collect()
    assert reference() is None
