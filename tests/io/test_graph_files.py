"""Graph files: old ones open, and damaged ones are refused or are harmless."""

import copy
import hashlib
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from damage import flipped_bits
from op_table import FULL, assert_matches
from safetensors import safe_open
from safetensors.numpy import save_file

import parigrad as pg
from parigrad.graph.op import OPS

# Users hold files like this one. Never write it again: add another beside it.
VERSION_1 = Path(__file__).parents[1] / "stored_samples" / "version1.graph"
VERSION_2 = VERSION_1.with_name("version2.graph")
FUSED = VERSION_1.with_name("version2_fused.graph")
X = np.sin(np.arange(32, dtype=np.float32)).reshape(1, 4, 2, 4)
INPUTS = {"ids": np.array([[2, 0, -1]]), "key": np.array([0, 42], np.uint32)}
WEIGHT = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


def run(path, device=None):
    exe = pg.Session(device).compile(pg.Graph.load(path))
    exe.set_param("weight", WEIGHT)
    return [output.numpy() for output in exe.run(**INPUTS)]


def contents(path=VERSION_1):
    with safe_open(path, framework="numpy") as file:
        return json.loads(file.metadata()["parigrad.graph"]), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.fixture
def written(tmp_path):
    def write(document, arrays, version="1", is_signed=False):
        text = document if isinstance(document, str) else json.dumps(document)
        metadata = {"parigrad.graph.version": version, "parigrad.graph": text}
        if is_signed:  # As the manual specifies it.
            covered = f"parigrad.graph\n{text}\nparigrad.graph.version\n{version}\n"
            metadata["parigrad.graph.sha256"] = hashlib.sha256(covered.encode()).hexdigest()
        save_file(arrays, tmp_path / "edited", metadata)
        return tmp_path / "edited"

    return write


@pytest.mark.parametrize("path", [VERSION_1, VERSION_2], ids=lambda path: path.stem)
def test_a_file_of_each_version_gives_the_right_values(device, path):
    table = np.arange(20).reshape(5, 4) / 16
    rows = table[[2, 0, 4]]
    hidden = rows @ WEIGHT.astype(np.float64).T + [1, 0, -1, 0.5]
    weights = np.exp(hidden @ hidden.T / 2) * np.tri(3)
    weights /= weights.sum(1, keepdims=True)
    table[[2, 0, 4]] += rows
    attended, for_values, joined, scattered, largest, bits = run(path)
    assert_matches(attended, (weights @ rows).reshape(1, 3, 1, 4), "accumulated")
    assert_matches(for_values, weights.sum(0).repeat(4).reshape(1, 3, 1, 4), "accumulated")
    assert_matches(joined, np.concatenate([np.maximum(hidden, 0), hidden[:, ::-2]], 1), "accumulated")
    assert (joined.dtype, scattered.tolist()) == (pg.bfloat16, table.tolist())
    assert (largest.tolist(), bits.tolist()) == (hidden.argmax(1).tolist(), [2465931498, 430176367, 255383827])


def run_fused(path, device=None):
    return [output.numpy() for output in pg.Session(device).compile(pg.Graph.load(path)).run(x=X, n=[3])]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_stored_file_with_fused_ops_gives_the_right_values(device):
    ops = {node["op"] for node in contents(FUSED)[0]["nodes"]}
    assert ops >= {"convolution", "max_pool", "rope", "attention", "norm", "softmax", "wkv7", "loop"}
    x = X.astype(np.float64)
    pooled = np.einsum("oc,bchw->bohw", np.arange(12).reshape(3, 4) / 8, x).reshape(1, 3, 1, 2, 2, 2).max((3, 5))
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(8).reshape(4, 1, 2))
    attended = np.einsum("bhts,bshd->bthd", softmax(np.einsum("bthd,bshd->bhts", x, x[:, :3]) / 2), x[:, :3])
    state, ys = np.zeros((2, 4, 4)), []
    for step in x[0]:
        state = state * np.exp(-step * step)[:, None] + step[:, :, None] * step[:, None]
        ys.append((state * step[:, None]).sum(-1))
    normed = softmax(x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5))
    expected = pooled, np.concatenate([turned.real, turned.imag], -1), attended, normed, [ys], x[0, 0] + x[0].sum(0)
    for actual, wanted in zip(run_fused(FUSED), expected, strict=True):
        assert_matches(actual, np.array(wanted), "accumulated")


def test_version_1_s_lone_operand_of_one_axis_is_attention_s_lengths(device):
    q, lengths = X.reshape(-1)[:24].repeat(2).reshape(2, 3, 2, 4), np.array([2, 3])
    found = pg.Session().compile(pg.Graph.load(VERSION_1.with_name("version1_kv_length.graph"))).run(q=q, n=lengths)
    seen = np.arange(3) <= (np.arange(3)[:, None] + lengths[:, None, None, None] - 3)

    def loss(q):
        return (pg.nn.functional.attention(q, q, q, mask=seen) ** 2).sum()

    for actual, wanted in zip(found, pg.value_and_grad(loss)(pg.asarray(q)), strict=True):
        assert_matches(actual, np.asarray(wanted), "accumulated")


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("convolution", {"slides": [[1, 2, 0, 1, 0], [1, 4, 1, 1, 0]]}, "all but the last are positive"),
        ("convolution", {"slides": [[1, 2], [1, 4]]}, "slides=.* is not valid"),
        ("convolution", {"slides": [[2, 2, 1, 1, 0], [1, 4, 1, 1, 0]]}, "do not fit"),
        ("convolution", {"slides": [[1, 2, 1, 1, 1 << 50], [1, 4, 1, 1, 0]]}, "with its padding"),
        ("max_pool", {"slides": [[2, 1, 2, 1, -9], [2, 2, 2, 1, 0]]}, "negative padding"),
        ("attention", {"absent": []}, "mask of int64"),
        ("attention", {"absent": ["q"]}, "not optional operands"),
        ("norm", {"eps": "small"}, "must be a float"),
        ("loop", {"length": 5}, "operand 1 must be"),
        ("loop", {"guarded": True}, "a guarded loop has no slices"),
    ],
)
def test_odd_attributes_of_a_fused_op_are_refused(written, op, attrs, message):
    document, arrays = contents(FUSED)
    number = [node["op"] for node in document["nodes"]].index(op)
    document["nodes"][number]["attrs"] |= attrs
    with pytest.raises(pg.FileError, match=f"node {number} .*{message}"):
        pg.Graph.load(written(document, arrays, "2", is_signed=True))


@pytest.mark.parametrize(
    ("op", "count", "attrs", "message"),
    [
        ("matmul", 2, {"ordered": True}, "no file may set"),
        ("exp", 1, {"fast_math": True}, "no file may set"),
        ("placeholder", 0, {}, "no such op"),
        ("transfer", 1, {}, "no such op"),
        ("chained_matmul", 2, {}, "no such op"),
    ],
)
def test_what_only_the_compiler_makes_is_refused(written, op, count, attrs, message):
    typed = {"dtype": "float32", "shape": [2, 2]}
    nodes = [{"op": "input", "inputs": [], "attrs": {"name": "x"}}, {"op": op, "inputs": [0] * count, "attrs": attrs}]
    document = {"name": "g", "nodes": [node | typed for node in nodes], "outputs": [1], "crc32": {}}
    with pytest.raises(pg.FileError, match=f"node 1 .*{message}"):
        pg.Graph.load(written(document, {}, "2", is_signed=True))


def test_the_checksum_covers_metadata_that_is_added(tmp_path):
    with safe_open(FUSED, framework="numpy") as file:
        save_file(contents(FUSED)[1], tmp_path / "graph", file.metadata() | {"note": "more"})
    with pytest.raises(pg.FileError, match="checksum"):
        pg.Graph.load(tmp_path / "graph")


def test_an_attribute_that_is_not_finite_survives_a_file(tmp_path, on_cpu):
    graph = pg.Graph()
    graph.set_outputs(pg.nn.functional.rms_norm(graph.input("x", (2,)), eps=np.inf))
    graph.save(tmp_path / "graph")
    assert pg.Session().compile(pg.Graph.load(tmp_path / "graph")).run(x=[1.0, 2.0])[0].tolist() == [0, 0]


def test_the_manual_gives_each_op_that_it_lists_its_attributes():
    page = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text(encoding="utf-8")
    rows = [
        [re.findall(r"`(\w+)`", cell) for cell in line.split("|")] for line in page.split("### Ops")[1].splitlines()
    ]
    listed = {op: row[3] for row in rows if len(row) > 3 for op in row[1]}
    for name in listed.keys() - {"input", "param", "stored", "step_input", "loop"}:
        assert listed[name] == [key for key, attr in OPS[name].attrs.items() if attr.is_stored], name


@pytest.mark.parametrize(
    ("op", "edit", "message"),
    [
        ("slice", {"start": 7}, "it reads from 7"),
        ("slice", {"step": 0}, "step 0"),
        ("slice", {"axis": -1}, "axis=-1 is not valid"),
        ("slice", {"axis": True}, "must be an int"),
        ("permute", {"axes": [0, 0]}, "each axis"),
        ("take", {"shape": [1, 3, 9]}, "claims"),
        ("take", {"op": "exec"}, "no such op"),
        ("take", {"inputs": [0, 10**6]}, "does not come before"),
        ("matmul", {"inputs": [0]}, r"operands \(a, b, bias\?\), but was given 1"),
        ("matmul", {"narrow": True}, "no attribute 'narrow'"),
        ("broadcast", {"shape": [0, 1 << 62]}, "elements"),
        ("constant", {"bits": "00"}, "hexadecimal"),
        ("stored", {"name": "absent"}, "no array"),
        ("stored", {"shape": [500, 4]}, "claims"),
        ("attention", {"scale": float("nan")}, "finite"),
        ("result", {"index": 5}, "no result 5"),
        ("cast", {"dtype": "object"}, "not a dtype"),
    ],
)
def test_the_node_at_fault_is_named(written, op, edit, message):
    document, arrays = contents()
    number = [node["op"] for node in document["nodes"]].index(op)
    document["nodes"][number] |= edit
    with pytest.raises(pg.FileError, match=f"node {number} .*{message}"):
        pg.Graph.load(written(document, arrays))


@pytest.mark.parametrize("op", ["take", "scatter", "scatter_add"])
@pytest.mark.parametrize("claimed_size", [None, 1 << 40])
def test_indices_are_checked_though_the_file_does_not(device, written, op, claimed_size):
    def node(op, inputs, dtype, **attrs):
        return {"op": op, "inputs": inputs, "dtype": dtype, "shape": [2], **attrs}

    nodes = [node("input", [], "float32", name="x"), node("input", [], "int64", name="i")]
    nodes += [node("check_index", [1], "int64", size=claimed_size, wrap=False)] if claimed_size else []
    nodes.append(node(op, [0, len(nodes) - 1] + [0] * (op != "take"), "float32", axis=0))
    graph = pg.Graph.load(written({"name": "g", "nodes": nodes, "outputs": [len(nodes) - 1], "crc32": {}}, {}))
    with pytest.raises(IndexError, match=f"index {1 << 30} is out of range"):
        pg.Session().compile(graph).run(x=[1, 2], i=[0, 1 << 30])[0].numpy()


def test_a_file_that_is_not_a_whole_graph_is_refused(written, tmp_path):
    document, arrays = contents()
    whole = VERSION_1.read_bytes()
    for name, data in {"cut": whole[:-3], "empty": b"", "flipped": whole[:-1] + bytes([whole[-1] ^ 1])}.items():
        (tmp_path / name).write_bytes(data)
    pg.save(tmp_path / "arrays", arrays)
    for make, message in [
        (lambda: tmp_path / "cut", "is truncated"),
        (lambda: tmp_path / "empty", "is truncated"),
        (lambda: tmp_path / "flipped", "checksum"),
        (lambda: tmp_path / "arrays", "pg.load"),
        (lambda: tmp_path / "absent", "no such file"),
        (lambda: tmp_path, "no such file"),
        (lambda: written(document, arrays, version="3"), "version '3'.*Upgrade"),
        (lambda: written(document, arrays, version="2"), "checksum"),
        (lambda: written("[" * 100000, arrays), "not a sound graph"),
        (lambda: written([], arrays), "must have a name"),
        (lambda: written(document | {"outputs": [-1]}, arrays), "output 0"),
    ]:
        with pytest.raises(pg.FileError, match=message):
            pg.Graph.load(make())


def test_every_flipped_bit_is_refused(tmp_path, on_cpu):
    graph = pg.Graph("g")
    graph.set_outputs(graph.input("x", (2,)) * 0.5 + pg.asarray([1.0, 2.0]))
    graph.save(path := tmp_path / "graph")
    whole = path.read_bytes()
    downgraded = whole.replace(b'version":"2"', b'version":"1"')
    for damaged in (downgraded, *flipped_bits(whole)):
        path.write_bytes(damaged)
        with pytest.raises(pg.FileError):
            pg.Graph.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_disk(values, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    graph = pg.Graph.load(VERSION_1)
    graph.save(tmp_path / "graph")
    before = (tmp_path / "graph").read_bytes()
    monkeypatch.setattr("safetensors.numpy.save_file", fill_disk)
    with pytest.raises(pg.FileError, match="No space"):
        graph.save(tmp_path / "graph")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(("path", "version", "run"), [(VERSION_1, "1", run), (FUSED, "2", run_fused)], ids=["1", "2"])
def test_random_edits_are_refused_or_run_with_no_foreign_error(written, path, version, run):
    (original, arrays), chosen = contents(path), random.Random(0)
    odd = [None, True, -1, 0, 1, 2, 3, 1 << 40, 1 << 70, 1.5, "", "bool", "int8", "float64", [], [0], [[]], [1, 0], {}]
    ran = 0
    for _ in range(6000 if FULL else 600):
        document = copy.deepcopy(original)
        node, other = chosen.choices(document["nodes"], k=2)
        if "attrs" in node and chosen.random() < 0.5:
            node, other = node["attrs"], other.get("attrs", {})
        field = chosen.choice(list(node))
        if isinstance(node[field], list) and node[field] and field != "absent" and chosen.random() < 0.6:
            numbers = chosen.choice(node[field]) if field == "slides" else node[field]
            numbers[chosen.randrange(len(numbers))] += chosen.choice([-3, -2, -1, 1, 2])
        else:
            node[field] = chosen.choice([chosen.choice(odd), other.get(field)])
        try:
            ran += document != original and bool(run(written(document, arrays, version, version == "2"), "cpu"))
        except pg.Error:
            continue
    assert ran > 5
