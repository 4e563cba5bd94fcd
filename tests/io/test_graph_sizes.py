"""Graphs whose inputs have named sizes, and their files."""

import hashlib
import json
import math

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import parigrad as pg
from parigrad import models, nn
from parigrad.nn import functional as F


def rows(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def built(f, *shapes, **options):
    graph = pg.Graph("g", **options)
    outputs = f(*(graph.input(name, shape) for name, shape in zip("xyz", shapes, strict=False)))
    graph.set_outputs(*pg.tree.leaves(outputs))
    return graph


def test_a_saved_graph_runs_at_any_sizes_with_one_trace(tmp_path, traces, device):
    w = rows(4, 3)
    graph = built(
        lambda x, y: (pg.tanh(x @ pg.asarray(w)).mean(1) * y[:, None], pg.arange(x.shape[1]) + x.size),
        ("batch", "length", 4),
        ("batch",),
    )
    graph.save(tmp_path / "g")
    loaded = pg.Graph.load(tmp_path / "g")
    assert loaded.inputs == graph.inputs and loaded.inputs["x"].shape == ("batch", "length", 4)
    assert repr(loaded) == "Graph('g', inputs=(x: float32[batch,length,4], y: float32[batch]), params=())"
    executable = pg.Session().compile(loaded)
    for call, (batch, length) in enumerate([(3, 5), (7, 2), (4, 4), (40, 33), (1, 6), (5, 1), (0, 3)]):
        traces.clear()
        means, counted = executable.run(x=(x := rows(batch, length, 4)), y=(y := rows(batch)))
        np.testing.assert_allclose(means.numpy(), np.tanh(x @ w).mean(1) * y[:, None], atol=1e-5)
        assert counted.tolist() == list(range(x.size, x.size + length)) and not (traces and 0 < call < 4)


def _layers():
    pg.random.seed(0)
    layer, lstm = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), nn.LSTM(8, 4, batch_first=True)
    gpt, convolution = models.GPT(models.GPTConfig(1, 8, 2, 10, 8)), nn.Conv1d(8, 4, 3, padding=1)
    experts = nn.MixtureOfExperts(8, 8, 2, 1)
    return {
        "encoder": layer,
        "lstm": lstm,
        "gpt": lambda x: gpt(x.argmax(-1)),
        "convolution": lambda x: convolution(x.mT),
        "experts": experts,
        "gradient": pg.grad(lambda x: (x[:, 1:] * x[:, :-1]).sum() + F.softmax(x[:, -1]).var()),
        "einsum": lambda x: pg.einsum("btd,bsd,bse->bte", x, x, x),
        "halves": lambda x: (x[:, : x.shape[1] // 2], pg.concat([x[:, 1:], x[:, :1]], 1), x[:, ::-1]),
        "mask": lambda x: pg.tril(x @ x.mT) / pg.sqrt(pg.asarray(x.shape[1], pg.float32)),
    }


@pytest.mark.parametrize(
    "name", ["encoder", "lstm", "gpt", "convolution", "experts", "gradient", "einsum", "halves", "mask"]
)
def test_it_gives_what_the_function_does_for_small_sizes_too(name, tmp_path, on_cpu):
    built(f := _layers()[name], ("batch", "length", 8)).save(tmp_path / "g")
    executable = pg.Session().compile(pg.Graph.load(tmp_path / "g"))
    for shape in [(3, 7, 8), (2, 2, 8), (1, 1, 8)]:
        expected = pg.tree.leaves(f(pg.asarray(rows(*shape))))
        for actual, wanted in zip(executable.run(x=rows(*shape)), expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("f", "good", "bad", "condition"),
    [
        (lambda x: x + pg.arange(6.0)[: x.shape[0]], 6, 7, "n is at most 6"),
        (lambda x: x[:100], 100, 99, "n is at least 100"),
        (lambda x: x * 2 if x.shape[0] > 3 else x, 4, 3, "n is at least 4"),
        (lambda x: x * (2 if x.shape[0] == 12 else 3), 11, 12, "n is not 12"),
        (lambda x: x.squeeze(), 2, 1, "n is not 1"),
        (lambda x: x.reshape(-1, 2), 6, 7, r"is 0"),
        (lambda x: x[2], 3, 2, "n is at least 3"),
    ],
)
def test_sizes_that_break_a_condition_are_refused(f, good, bad, condition, tmp_path, on_cpu):
    built(f, ("n",)).save(tmp_path / "g")
    executable = pg.Session().compile(pg.Graph.load(tmp_path / "g"))
    assert executable.run(x=rows(good))[0].tolist() == f(pg.asarray(rows(good))).tolist()
    with pytest.raises(pg.ShapeError, match=f"cannot run with n = {bad}: .*only where .*{condition}"):
        executable.run(x=rows(bad))


def test_typical_sizes_choose_the_branch(on_cpu):
    graph = built(lambda x: x * 2 if x.shape[0] > 50 else x, ("n",), sizes={"n": 64})
    assert pg.Session().compile(graph).run(x=np.ones(51, np.float32))[0].sum().item() == 102


def test_one_name_has_one_value(on_cpu):
    graph = pg.Graph("g")
    x = graph.input("x", ("n", 2))
    graph.set_outputs(x * graph.param("y", x.shape[:1])[:, None], x.max(0))
    executable = pg.Session().compile(graph)
    executable.set_param("y", rows(3))
    assert executable.run(x=rows(3, 2))[0].shape == (3, 2)
    with pytest.raises(pg.ShapeError, match="n = 4 by 'x', and n = 3 by 'y'"):
        executable.run(x=rows(4, 2))
    with pytest.raises(pg.ShapeError, match=r"must have shape \('n', 2\), not \(3, 5\)"):
        executable.run(x=rows(3, 5))
    executable.set_param("y", rows(0))
    with pytest.raises(pg.ShapeError, match=r"cannot run with n = 0: .*max.*empty"):
        executable.run(x=rows(0, 2))


@pytest.mark.parametrize(
    "use", [len, list, lambda x: range(x.shape[0]), lambda x: math.sqrt(x.size), lambda x: 1 / x.size,
            lambda x: x.shape[0] in {1, 2}, lambda x: pg.arange(x.shape[0]).sum().item()],
)  # fmt: skip
def test_code_that_needs_the_value_of_a_size_is_refused_at_its_line(use, on_cpu):
    with pytest.raises(pg.TraceError, match=r"test_graph_sizes.py:\d+ needs the value of n,"):
        built(use, ("n",))


def test_mistakes_in_building_name_the_sizes(on_cpu):
    with pytest.raises(pg.ShapeError, match=r"\(a,\) and \(b,\) do not broadcast"):
        built(pg.add, ("a",), ("b",))
    with pytest.raises(pg.ShapeError, match=r"\(a,\) and \(12,\) do not broadcast"):
        built(pg.add, ("a",), (12,))
    with pytest.raises(pg.TraceError, match="global random stream"):
        built(F.dropout, ("a",))
    with pytest.raises(pg.ArgumentError, match="cannot name a size"):
        built(pg.exp, ("2 * a",))
    with pytest.raises(pg.ArgumentError, match="typical values"):
        pg.Graph(sizes={"a": 1})
    graph = pg.Graph()
    with pytest.raises(pg.ArgumentError, match="no formula"):
        graph.input("y", (graph.input("x", "a").shape[0] + 1,))


def test_other_work_goes_on_while_graphs_are_built(on_cpu):
    first, second, f = pg.Graph(), pg.Graph(), pg.compile(lambda x: x.mean(0) * len(x))
    x, y = first.input("x", ("n",)), second.input("x", ("n",))
    assert [f(pg.ones(n)).item() for n in (2, 3, 4)] == [2, 3, 4] == [pg.ones(n).sum().item() for n in (2, 3, 4)]
    with pytest.raises(pg.TraceError, match="size of another"):
        x + y
    first.set_outputs(x[3]), second.set_outputs(y + 1)
    assert pg.Session().compile(second).run(x=[1])[0].tolist() == [2]


def _edited(path, edit):
    with safe_open(path, framework="numpy") as file:
        document, arrays = json.loads(file.metadata()["parigrad.graph"]), {x: file.get_tensor(x) for x in file.keys()}  # noqa: SIM118
    edit(document)
    text = json.dumps(document)
    digest = hashlib.sha256(f"parigrad.graph\n{text}\nparigrad.graph.version\n2\n".encode()).hexdigest()
    save_file(arrays, path, {"parigrad.graph.version": "2", "parigrad.graph": text, "parigrad.graph.sha256": digest})
    return path


def _with_extent(formula, node=-1):
    return lambda document: document["nodes"][node].update(shape=[{"formula": formula}])


def _nested(depth):
    return "n" if not depth else [[1, ["max", _nested(depth - 1), [[2]]]]]


@pytest.mark.parametrize(
    "edit",
    [
        *map(_with_extent, ["m", "__import__('os')", 3, [[1.5, "n"]], [["n"]], [[]], [[1, ["pow", "n", "n"]]]]),
        *map(_with_extent, [[[1, ["div", "n"]]], [[1, ["div", "n", []]]], [[1, *"n" * 99]], _nested(60), [[2, "n"]]]),
        _with_extent([[2, "n"]], 0),
        lambda document: document.pop("conditions"),
        lambda document: document["sizes"].update(n="12"),
        lambda document: document["sizes"].update(n=-1),
        lambda document: document["sizes"].update(n=1 << 50),
        lambda document: document["sizes"].update(unused=3),
        lambda document: document["conditions"].append({"size": {"formula": "n"}, "most": 1}),
        lambda document: document["conditions"].append({"size": {"formula": "n"}, "most": "values[0]"}),
        lambda document: document["conditions"].append({"size": "n"}),
        lambda document: document["conditions"].append([]),
    ],
)
def test_a_file_with_a_bad_formula_is_refused(edit, tmp_path, on_cpu):
    built(pg.exp, ("n",)).save(tmp_path / "g")
    with pytest.raises(pg.FileError, match="not a sound graph"):
        pg.Graph.load(_edited(tmp_path / "g", edit))


def test_a_file_that_lost_its_conditions_still_reads_only_its_arrays(tmp_path, on_cpu):
    def without_checks(document):
        document["conditions"] = []
        take = next(node for node in document["nodes"] if node["op"] == "take")
        take["inputs"][1] = next(n for n, node in enumerate(document["nodes"]) if node["op"] == "iota")

    table = pg.asarray(rows(20))
    built(lambda x: table[: x.shape[0]], ("n",)).save(tmp_path / "sliced")
    built(lambda x: table[pg.arange(x.shape[0])], ("n",)).save(tmp_path / "taken")
    sliced = pg.Graph.load(_edited(tmp_path / "sliced", lambda document: document.update(conditions=[])))
    for graph in (sliced, pg.Graph.load(_edited(tmp_path / "taken", without_checks))):
        executable = pg.Session().compile(graph)
        assert executable.run(x=rows(15))[0].tolist() == table[:15].tolist()
        with pytest.raises((pg.ShapeError, IndexError), match="size 20"):
            executable.run(x=rows(21))[0].tolist()


def test_padding_to_a_multiple_and_a_median_hold_for_every_remainder(device):
    def outputs(x):
        missing = -x.shape[1] % 4
        return F.pad(x, (0, missing)), pg.pad(x, ((0, 0), (missing, 0))), pg.median(x, 1)

    executable = pg.Session().compile(built(outputs, (2, "length")))
    for length in (12, 5, 8, 1, 14):
        after, before, median = executable.run(x=(x := rows(2, length)))
        np.testing.assert_array_equal(after.numpy(), np.pad(x, ((0, 0), (0, -length % 4))))
        np.testing.assert_array_equal(before.numpy(), np.pad(x, ((0, 0), (-length % 4, 0))))
        np.testing.assert_allclose(median.numpy(), np.median(x, 1), rtol=1e-6)
