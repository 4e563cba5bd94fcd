"""`parigrad check model.onnx`: its inputs, the nodes that it blames, and what it refuses."""

import html
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import normal, parsed
from planted_faults.planting import Watch, miscompiling

import parigrad as pg
from parigrad.cli.main import main
from parigrad.parity.onnx_inputs import sample_inputs


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Gives the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(model, *arguments, device="cpu"):
        Path("model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return main(["check", "model.onnx", "--device", device, *arguments]), *capsys.readouterr()

    return run


def encoder():
    text = """(int64[batch, length] ids, int64[batch, length] attention_mask) => (y) {
        flat = Identity(ids)  [embed] e = Gather(table, flat)  m = Cast<to=1>(attention_mask)
        [project] h = MatMul(e, w)  [center] c = Sub(h, e)  t = Tanh(c)  s = ReduceSum<keepdims=0>(t, last)
        [divide] y = Div(s, count) }"""
    text = text.replace("[divide]", "count = ReduceSum(m, last) [divide]")
    return parsed(text, table=normal(11, 8), w=normal(8, 8), last=np.int64([-1]))


def test_a_sound_model_passes_on_inputs_that_suit_it(check, device):
    status, output, errors = check(encoder(), "--size", "length=5", "--json", "a.json", device=device)
    assert (status, errors) == (0, "") and "No fault in" in output
    assert "ids: int64[2,5], uniform from 0 to 10" in output and "batch=2, length=5" in output
    report = json.loads(Path("a.json").read_text())
    assert report["ok"] and "node 'project' (MatMul)" in [kernel["part"] for kernel in report["kernels"]]


def test_each_device_is_checked_unless_some_are_named(check, capsys):
    check(parsed("(float[3] x) => (y) { y = Neg(x) }"))
    assert main(["check", "model.onnx"]) == 0
    output = capsys.readouterr().out
    assert all(f"No fault in 1 kernel on {device}." in output for device in pg.devices())


def test_a_wrong_kernel_is_blamed_on_its_node(check, on_cpu):
    with Watch(lambda step: True, miscompiling("subtract", lambda apply, a, b: apply(b, a))).running():
        status, output, _ = check(encoder(), "--reproducer", "bug.py")
    assert status == 1 and "wrong: subtract" in output and "at node 'center' (Sub) of model.onnx" in output
    assert "node 'center' (Sub)" in Path("bug.py").read_text()


def test_a_kernel_that_only_decides_a_size_is_checked_too(check, on_cpu):
    text = """(float[3] x) => (y) { e = Exp(x) [gap] d = Sub(e, x) a = Abs(d) n = Cast<to=7>(a)
        y = ConstantOfShape(n) }"""
    with Watch(lambda step: True, miscompiling("subtract", lambda apply, a, b: apply(b, a) * 2)).running():
        status, output, _ = check(parsed(text))
    assert status == 1 and "at node 'gap' (Sub)" in output


def test_a_model_that_quantizes_its_activations_may_round_them_otherwise(check):
    """Each value lies a hair from a tie, so in float64 many round the other way."""
    text = "(float[64] x) => (y) { t = Add(x, tie) q = QuantizeLinear(t, one) y = DequantizeLinear(q, one) }"
    np.savez("x.npz", x=np.full(64, 1e-9, np.float32))
    status, _, _ = check(parsed(text, tie=np.float32(20.5), one=np.float32(1)), "--inputs", "x.npz", "--json", "a.json")
    assert status == 0 and max(kernel["drift"] for kernel in json.loads(Path("a.json").read_text())["kernels"]) > 0.04


ROOT = "a = Abs(x) n = Neg(a) [root] r = Sqrt(n) z = Tanh(r)"
FUNCTION = f'<domain: "local", opset_import: ["" : 18]> Bend (x) => (z) {{ {ROOT} }}'
NESTINGS = {
    "": f"{ROOT} y = Neg(z)",
    " in node 'call' (Bend)": "[call] y = local.Bend(x)",
    " in the else_branch of node 'choice' (If)": f"""s = ReduceL1<keepdims=0>(x) t = Neg(s) c = Less(s, t)
        [choice] y = If(c) <then_branch = g () => (k) {{ k = Neg(x) }}, else_branch = h () => (z) {{ {ROOT} }}>""",
    " in node 'call' (Bend) in the body of node 'repeat' (Loop)": """count = Constant<value_int=3>()
        [repeat] y = Loop(count, "", x) <body = g (i, c, v) => (d, z) { d = Identity(c) [call] z = local.Bend(v) }>""",
    " in the body of node 'rows' (Scan)": f"""[rows] y = Scan(x) <num_scan_inputs = 1,
        body = g (row) => (z) {{ {ROOT.replace("(x)", "(row)")} }}>""",
}


@pytest.mark.parametrize("around", NESTINGS)
@pytest.mark.parametrize("reads", [False, True], ids=["one plan", "with a read by the host"])
def test_a_nan_is_blamed_on_its_node_and_those_around_it(check, around, reads):
    other = "w = NonZero(x)" if reads else "w = Exp(x)"
    status, output, _ = check(parsed(f"(float[4, 3] x) => (y, w) {{ {other} {NESTINGS[around]} }}", functions=FUNCTION))
    assert status == 1 and "nonfinite: sqrt" in output
    assert f", at node 'root' (Sqrt){around} of model.onnx\n" in output


def test_an_op_that_runs_by_its_standard_body_is_blamed_whole(check):
    model = parsed("(float[1, 2, 2, 2] x) => (y) { e = Exp(x) b = Mul(e, big) [mvn] y = MeanVarianceNormalization(b) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e30), "big"))
    status, output, _ = check(model)
    assert status == 1 and ", at node 'mvn' (MeanVarianceNormalization) of model.onnx\n" in output


def test_a_nan_that_is_discarded_is_no_fault_even_across_a_read(check):
    text = "(float[9] x) => (y, w) { r = Sqrt(x) bad = IsNaN(r) w = NonZero(bad) y = Where(bad, x, r) }"
    assert check(parsed(text))[0] == 0


def test_a_nan_that_no_kernel_made_fails_and_its_carrier_is_named(check):
    status, _, errors = check(parsed("(float[2] x) => (y) { y = Mul(x, w) }", w=np.float32([1, np.nan])))
    assert status == 1 and "the output 'y' holds NaN" in errors and "The initializer 'w'" in errors


def test_a_name_stays_text_in_every_report(check):
    model, name = parsed("(float[9] x) => (y) { y = Log(x) }"), "<img src=x>\x1b[2J\n{é}"
    model.graph.node[0].name = name
    status, output, _ = check(model, "--html", "a.html", "--json", "a.json", "--reproducer", "a.py")
    page, part = Path("a.html").read_text(encoding="utf-8"), f"node {name!r} (Log)"
    assert status == 1 and part in output and "\x1b" not in output
    assert html.escape(part) in page and "<img" not in page
    assert json.loads(Path("a.json").read_text())["faults"][0]["part"] == part
    compile(Path("a.py").read_text(encoding="utf-8"), "a.py", "exec")


def test_given_inputs_are_used_and_set_the_sizes_of_the_others(check):
    np.savez("inputs.npz", ids=np.int64([[1, 2, 3]]))
    status, output, _ = check(encoder(), "--inputs", "inputs.npz")
    assert status == 0 and "ids: int64[1,3], from the file" in output and "attention_mask: int64[1,3]" in output
    np.savez("inputs.npz", ids=np.int64([[1, 2, 30]]))
    status, _, errors = check(encoder(), "--inputs", "inputs.npz")
    assert status == 1 and "index 30 is out of range for an axis of size 11, at node 'embed' (Gather)" in errors


def test_drawn_inputs_follow_their_uses_and_names_and_the_seed(on_cpu):
    text = """(int32[n, t] ids, int64[n, t] position_ids, float[n, past_t, 2] past, int64[n, total_t] mask,
        float[n, "t + 1"] more, int64[n] lengths, uint8[?, 3, ?, ?] image) => (y, z) {
        y = local.Look(ids, table)  z = Gather(table, position_ids) }"""
    look = '<domain: "local", opset_import: ["" : 18]> Look (i, t) => (y) { y = Gather<axis=1>(t, i) }'
    model = pg.from_onnx(parsed(text, functions=look, table=normal(5, 7)))
    first, again, other = (
        {name: x.values for name, x in sample_inputs(model, {}, {"t": 40, "image:2": 9}, seed)[0].items()}
        for seed in (0, 0, 1)
    )
    assert set(first["ids"].flat) == set(range(7)) and first["ids"].dtype == np.int32
    assert first["position_ids"][1, :7].tolist() == [0, 1, 2, 3, 4, 0, 1] and first["lengths"].tolist() == [40, 40]
    assert first["mask"].sum(1).tolist() == [56, 42] and first["more"].shape == (2, 41)
    assert first["image"].shape == (2, 3, 9, 64) and first["image"].max() == 255
    pg.testing.assert_close(first, again, rtol=0, atol=0)
    assert (first["past"] != other["past"]).all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--size", "width=3"], "no size 'width'. Use one of: batch, length."),
        (["--size", "batch"], "as in batch=4"),
        (["--size", "batch=-1"], "as in batch=4"),
        (["--size", "batch=999999999"], "Set smaller sizes"),
        (["--size", "batch=3", "--inputs", "ids.npz"], "is 1 in the given inputs"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--inputs", "unknown.npz"], "no input 'tokens'. It takes ids, attention_mask."),
        (["--inputs", "floats.npz"], "must be int64"),
        (["--inputs", "ids.npz", "--json", "ids.npz"], "named twice"),
        (["--seed", "-1"], "--seed"),
        (["--every", "2"], "needs a script"),
        (["--full"], "Leave out the model"),
        (["ids.npz"], "give its inputs with --inputs"),
    ],
)
def test_a_bad_option_is_refused_before_anything_runs(check, arguments, words):
    np.savez("ids.npz", ids=np.int64([[1]]))
    np.savez("unknown.npz", tokens=np.int64([[1]]))
    np.savez("floats.npz", ids=np.float32([[1]]))
    status, output, errors = check(encoder(), *arguments)
    assert status in (1, 2) and output == "" and words in errors and errors.count("\n") == 1


def test_a_model_that_cannot_be_checked_gets_the_cause_and_the_cure(check):
    for model, words in [
        (encoder().SerializeToString()[:200], "model.onnx is damaged"),
        (parsed("(float[2] x) => (y) { y = Unheard(x) }"), "support:\n  the op Unheard, in node 'y'\n"),
        (parsed("(x) => (y) { y = Neg(x) }"), "Give it with --inputs"),
        (parsed("(float[n] x) => (y) { y = MatMul(x, w) }", w=normal(3, 3)), "set --size or give --inputs"),
    ]:
        status, _, errors = check(model)
        assert status == 1 and words in errors


def test_explain_and_profile_name_the_nodes(on_cpu, capsys):
    model, ids = pg.from_onnx(encoder()), np.ones((2, 3), np.int64)
    pg.explain(model, ids, ids, code=False)
    assert "at node 'project' (MatMul) of the ONNX model" in capsys.readouterr().out
    with pg.profile() as profile:
        pg.eval(model(ids, ids))
    assert "node 'project' (MatMul)" in str(profile)
