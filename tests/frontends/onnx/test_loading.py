"""Refusals, damaged files and external data."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import assert_matches, normal, parsed

import parigrad as pg

pytestmark = pytest.mark.usefixtures("on_cpu")


def product():
    return parsed("(float[N, 30] x) => (y) { h = MatMul(x, w) y = Add(h, b) }", w=normal(30, 20), b=normal(20))


def test_all_that_is_lacking_is_refused_in_one_message():
    text = """(float[1, 1, 2, 2] x, bool c) => (y) {
        a = local.Mystery(x) a2 = local.Mystery(a) b = Relu<slope = 2>(x) d = Pad<mode = "mirror">(x, pads)
        e = Cast<to = 8>(x) f = RandomNormalLike<seed = 1.0>(x) g = local.Wrapper(x)
        y = If(c) <then_branch = p () => (t) { t = Frobnicate(x) }, else_branch = q () => (u) { u = Neg(x) }>
    }"""
    functions = '<domain: "local", opset_import: ["" : 18]> Wrapper (a) => (b) { b = StringNormalizer(a) }'
    with pytest.raises(pg.ArgumentError) as caught:
        pg.from_onnx(parsed(text, functions=functions, pads=[0] * 8))
    assert [line.strip() for line in str(caught.value).splitlines()[1:-1]] == [
        "the op local.Mystery, in node 'a' and 1 more",
        "the attribute slope of Relu, in node 'b'",
        "Pad with mode='mirror', in node 'd'",
        "the dtype string, in node 'e'",
        "the attribute seed of RandomNormalLike, in node 'f'",
        "the op StringNormalizer, in node 'g'",
        "the op Frobnicate, in node 't'",
    ]


@pytest.mark.parametrize("opset", [9, 1000])
def test_an_op_of_an_opset_with_other_meanings_is_refused(opset):
    with pytest.raises(pg.ArgumentError, match=f"the op Clip of opset {opset}"):
        pg.from_onnx(parsed("(float[2] x) => (y) { y = Clip(x) }", opset))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)", "reads 'z'"),
        ("z = Neg(x)", "nothing makes the output 'y'"),
        ("y = Add(x)", "wrong number of inputs"),
        ("y = Concat(x, x)", "attribute axis"),
        ('y = Softmax<axis = "last">(x)', "attribute axis"),
        ("y = local.Again(x)", "Again"),
    ],
)
def test_a_malformed_graph_is_damaged(nodes, message):
    functions = '<domain: "local", opset_import: ["local" : 1]> Again (a) => (b) { b = local.Again(a) }'
    with pytest.raises(pg.FileError, match=f"damaged.*{message}"):
        pg.from_onnx(parsed(f"(float[2] x) => (y) {{ {nodes} }}", functions=functions))


def test_a_file_that_is_cut_short_missing_or_of_another_kind(tmp_path):
    data, path = product().SerializeToString(), tmp_path / "model.onnx"
    with pytest.raises(pg.FileError, match="cannot read"):
        pg.from_onnx(path)
    for content in (b"", b"<html></html>", data[:40], data[: len(data) // 2]):
        path.write_bytes(content)
        with pytest.raises(pg.FileError, match="model.onnx is damaged"):
            pg.from_onnx(path)


def test_a_changed_byte_gives_one_of_our_errors_or_a_model():
    text = """(float[N, 4] x) => (y) {
        h = Gemm<alpha = 2.0>(x, w) r = Reshape(h, s) g = HardSigmoid(r) y = Gelu<approximate = "tanh">(g)
    }"""
    data, errors = parsed(text, 20, w=normal(4, 1), s=[-1]).SerializeToString(), 0
    for place in range(len(data)):
        for mask in (1, 0x80):
            try:
                pg.from_onnx(data[:place] + bytes([data[place] ^ mask]) + data[place + 1 :])(normal(2, 4))
            except pg.Error:
                errors += 1
    assert errors > len(data)


def test_a_tensor_with_too_few_bytes():
    model = product()
    model.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(pg.FileError, match="the data of 'w' do not fit"):
        pg.from_onnx(model)


@pytest.fixture
def saved(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(product(), folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "model.onnx"


def test_external_data_is_read_from_the_models_folder(saved):
    assert_matches(product(), normal(2, 30), run=pg.from_onnx(str(saved)))
    with pytest.raises(pg.FileError, match="Pass the model's path"):
        pg.from_onnx(onnx.load(saved, load_external_data=False))


def test_a_model_and_its_data_may_both_be_links_into_one_folder(saved, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(saved.with_name(name))
    assert_matches(product(), normal(2, 30), run=pg.from_onnx(snapshot / "model.onnx"))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(saved, tmp_path, way):
    outside = saved.with_name("weights").rename(tmp_path / "weights")
    saved.with_name("link").symlink_to(outside)
    model = onnx.load(saved, load_external_data=False)
    location = {"relative": "../weights", "absolute": str(outside), "link": "link"}[way]
    model.graph.initializer[0].external_data[0].value = location
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(pg.FileError, match="outside the model's folder"):
        pg.from_onnx(saved)


def test_external_data_that_is_short_or_missing(saved):
    saved.with_name("weights").write_bytes(bytes(100))
    with pytest.raises(pg.FileError, match="has 100 bytes, which is too few for the tensor 'w'"):
        pg.from_onnx(saved)
    saved.with_name("weights").unlink()
    with pytest.raises(pg.FileError, match="'weights', which is missing"):
        pg.from_onnx(saved)


def test_the_callers_model_is_left_as_it_was():
    model = product()
    pg.from_onnx(model)(np.zeros((1, 30), np.float32))
    assert model == product()


def test_onnx_is_imported_only_to_load_and_its_absence_gives_the_cure():
    code = "import sys, parigrad as pg; f = pg.from_onnx; assert 'onnx' not in sys.modules\n"
    code += "sys.modules['onnx'] = None; f('model.onnx')"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install "parigrad[onnx]"' in errors
