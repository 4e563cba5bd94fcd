"""A loaded model is an ordinary module: it can be saved as a graph, trained, and run in exact mode."""

import subprocess
import sys

import numpy as np
import pytest
from onnx_models import in_onnxruntime, normal, parsed

import parigrad as pg

WITHOUT_ONNX = """
import sys
sys.modules["onnx"] = None
import numpy as np, parigrad as pg
(y,) = pg.Session("cpu").compile(pg.Graph.load("model.graph")).run(ids=np.load("ids.npy"))
np.save("y.npy", np.asarray(y))
"""


def tagger():
    """Its positions are looked up before any input is known."""
    text = """(int64[n, t] ids) => (float[n, t, 3] y) {
        s = Shape(ids)  t = Gather(s, one)  places = Range(zero, t, one)
        p = Gather(positions, places)  e = Gather(words, ids)  x = Add(e, p)
        h = LayerNormalization(x, scale)  steps = Transpose<perm=[1, 0, 2]>(h)
        all = GRU<hidden_size=4>(steps, w, r)  flat = Squeeze(all, axis)  rows = Transpose<perm=[1, 0, 2]>(flat)
        y = MatMul(rows, head) }"""
    shapes = {"words": (9, 6), "positions": (8, 6), "scale": (6,), "w": (1, 12, 6), "r": (1, 12, 4), "head": (4, 3)}
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    return parsed(text, zero=np.int64(0), one=np.int64(1), axis=np.int64([1]), **weights)


IDS = np.random.default_rng(0).integers(0, 9, (3, 5))


@pytest.mark.parametrize("shape", [(3, 5), ("batch", "length")])
def test_its_graph_runs_where_onnx_cannot_be_imported(on_cpu, tmp_path, shape):
    graph = pg.Graph("tagger")
    graph.set_outputs(*pg.from_onnx(tagger())(graph.input("ids", shape, pg.int64)))
    graph.save(tmp_path / "model.graph")
    np.save(tmp_path / "ids.npy", IDS)
    subprocess.run([sys.executable, "-c", WITHOUT_ONNX], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), in_onnxruntime(tagger(), IDS)[0], atol=1e-5)


def test_a_graph_computes_floats_from_its_named_sizes(on_cpu):
    model = parsed("(float[N] x) => (y) { n = Size(x) f = Cast<to = 1>(n) root = Sqrt(f) y = Div(x, root) }")
    graph = pg.Graph("scaled")
    graph.set_outputs(*pg.from_onnx(model)(graph.input("x", ("n",))))
    executable = pg.Session().compile(graph)
    assert [executable.run(x=np.ones(n, np.float32))[0][0].item() for n in (4, 16)] == [0.5, 0.25]


def test_a_trainer_fits_it_and_moves_every_parameter(on_cpu):
    model = pg.from_onnx(tagger())
    before = {name: x.numpy().copy() for name, x in model.parameters().items()}

    def loss(model, ids):
        return pg.nn.functional.cross_entropy(model(ids)[0].reshape(-1, 3), ids.reshape(-1) % 3)

    trainer = pg.Trainer(model, loss, optimizer=pg.optim.Adam(model.parameters(), lr=0.05))
    losses = [float(trainer.step(pg.asarray(IDS))["loss"]) for _ in range(40)]
    assert losses[-1] < losses[0] / 10
    assert len(before) == 6 and all((x.numpy() != before[name]).any() for name, x in model.parameters().items())


def test_exact_mode_gives_the_same_bits_compiled_or_not(on_cpu):
    model = pg.from_onnx(tagger())
    with pg.exact():
        plain, compiled = model(IDS)[0].numpy(), pg.compile(model)(IDS)[0].numpy()
    assert plain.tobytes() == compiled.tobytes()
    np.testing.assert_allclose(plain, in_onnxruntime(tagger(), IDS)[0], atol=1e-5)


def test_it_runs_on_the_device_that_it_is_moved_to(device):
    with pg.default_device("cpu"):
        (y,) = pg.from_onnx(tagger()).to(device)(IDS)
    assert y.device == device
    np.testing.assert_allclose(y.numpy(), in_onnxruntime(tagger(), IDS)[0], atol=1e-5)


def test_a_read_by_the_host_stores_no_value_that_is_done_with(on_cpu):
    text = "(float[n] x) => (y) { a = Exp(x) b = Sin(a) c = Cos(b) d = ReduceSum(c) y = NonZero(d) }"
    model, x = pg.from_onnx(parsed(text)), pg.asarray(normal(4096))
    with pg.profile() as profile:
        pg.eval(model(x))
    assert sum(kernel.bytes for kernel in profile.kernels) < 2 * x.nbytes
