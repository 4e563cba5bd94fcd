"""`parigrad check`, on the op table and on users' scripts."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from broken_kernels import broken_maximum
from op_table import FULL

import parigrad as pg
from parigrad.backends import backend_for
from parigrad.cli.main import main
from parigrad.core.dtypes import ORDERED
from parigrad.graph.op import OPS
from parigrad.ir import arithmetic
from parigrad.parity import vetting, watching
from parigrad.runtime import loaded_executable


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Gives the status, the output and the errors. `script` is the text of script.py, after its import."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, script=None):
        if script is not None:
            Path("script.py").write_text(f"import parigrad as pg\n{script}")
        return main(["check", *arguments]), *capsys.readouterr()

    yield run
    assert loaded_executable.watchers == []


def test_the_matrix_has_a_row_for_each_op_and_a_column_for_each_device(check):
    status, output, _ = check("--op", "rope", "--op", "det")
    devices = pg.devices()
    assert status == 0
    assert re.search(r"^op +cases +" + " +".join(devices) + "$", output, re.MULTILINE)
    assert re.search(
        rf"^det +\d+( +pass \(host\)){{{len(devices)}}}\nrope +\d+( +pass){{{len(devices)}}}$", output, re.M
    )


def test_the_quick_table_has_every_op_with_its_edge_values_and_the_full_one_every_dtype():
    quick, full = vetting.cases_by_op(full=False), vetting.cases_by_op(full=True)
    assert set(quick) == set(full) == {name for name, op in OPS.items() if op.samples}
    for name, cases in quick.items():  # The compiler knows ops by identity, so a copy of one would take another path.
        assert all(case.op is OPS[name] and case.dtype in case.op.dtypes for case in cases)
    with pg.default_device("cpu"):
        (values,) = quick["exp"][0].inputs()
    assert values.size > 100 and np.isnan(values).any() and np.isinf(values).any()
    assert {case.dtype for case in full["maximum"]} == set(ORDERED)


@pytest.mark.skipif(not FULL, reason="the op table's own tests run these cases: make test-full")
def test_a_sound_device_passes_the_whole_table(check, device):
    status, output, _ = check("--device", device)
    assert status == 0, output


def test_a_broken_op_fails_in_the_matrix_and_gets_a_page_and_a_reproducer(check, device):
    with broken_maximum():
        arguments = "--device", device, "--op", "maximum", "--op", "bitcast", "--html", "a.html", "--reproducer", "a.py"
        status, output, _ = check(*arguments)
    assert status == 1
    assert re.search(r"^bitcast +\d+ +pass\nmaximum +\d+ +\d+ FAILED$", output, re.MULTILINE)
    found = re.search(r"maximum, sample 0, float32\n    Element \d+ of \d+ is (\S+), and should be (\S+)\.", output)
    assert float(found[1]) < float(found[2])
    assert 'Term("maximum"' in Path("a.py").read_text() and "wrong" in Path("a.html").read_text(encoding="utf-8")


def test_a_wrong_backward_kernel_fails_although_the_forward_is_right(check, monkeypatch):
    monkeypatch.setattr(backend_for(pg.zeros(0, device="cpu").device), "_kernels", {})
    monkeypatch.setitem(arithmetic._ROUNDING, "chain", lambda a, b: a + b)
    status, output, _ = check("--device", "cpu", "--op", "gelu")
    assert status == 1 and "the gradient of gelu" in output


def test_an_op_that_crashes_does_not_hide_the_others(check, monkeypatch):
    apply = vetting.Case.apply
    monkeypatch.setattr(vetting.Case, "apply", lambda case, *x: apply(case, *x) if case.op.name == "real" else 1 / 0)
    status, output, _ = check("--device", "cpu", "--op", "imag", "--op", "real", "--html", "a.html")
    assert status == 1 and "ZeroDivisionError" in output and re.search(r"^real +\d+ +pass$", output, re.MULTILINE)


TRAINING = """\
import sys
import numpy as np
pg.random.seed(0)
model = pg.nn.Sequential(pg.nn.Linear(4, 3), pg.nn.Dropout(0.3))
trainer = pg.Trainer(model, lambda model, x: (model(x) ** 2).mean())
losses = [trainer.step(pg.random.normal((5, 4)))["loss"] for _ in range(4)]
np.savez(sys.argv[1], losses=losses, **model.state_dict())
"""


def test_a_script_computes_the_same_bits_and_each_plan_is_checked_once(check, device, monkeypatch):
    plans, check_plan = [], watching.check_plan
    monkeypatch.setattr(watching, "check_plan", lambda plan, *rest: plans.append(plan) or check_plan(plan, *rest))
    status, output, _ = check("script.py", "checked.npz", script=TRAINING)
    assert status == 0 and f"{len(plans)} plans checked" in output and "No fault" in output
    assert len(set(map(id, plans))) == len(plans) and sum(bool(plan.updated) for plan in plans) == 1
    monkeypatch.setattr(sys, "argv", ["script.py", "plain.npz"])
    exec(Path("script.py").read_text(), {})
    pg.testing.assert_close(dict(np.load("checked.npz")), dict(np.load("plain.npz")), rtol=0, atol=0)


@pytest.mark.parametrize(
    "run",
    [
        "print(f(x))",
        "pg.compile(f)(x)",
        "g = pg.Graph(); g.set_outputs(f(g.input('x', 6))); pg.Session().compile(g).run(x=x)",
        "pg.Trainer({'w': x}, lambda p: f(p['w']).sum()).step()['loss']",
        "import threading; (t := threading.Thread(target=pg.compile(f), args=[x])).start(); t.join()",
    ],
    ids=["uncompiled", "compiled", "session", "trainer", "thread"],
)
def test_a_wrong_kernel_is_found_however_a_script_runs_it(check, run):
    script = f"f = lambda x: pg.maximum(x, 0.25)\nx = pg.asarray([0.0, 1, 2, 3, 4, 5])\n{run}"
    with pg.default_device("cpu"), broken_maximum():
        status, output, _ = check("--device", "cpu", "script.py", script=script)
    assert status == 1
    assert re.search(r"^wrong: maximum .*script\.py:\d", output, re.MULTILINE)


def test_a_kernel_that_ends_in_the_compilers_own_copy_has_the_scripts_line(check):
    script = "x = pg.asarray([[1.0, 2], [3, 4]])\nprint(pg.exp(x).T)\nprint(x.sum())"
    _, output, _ = check("--device", "cpu", "script.py", script=script)
    assert "copy" in output and set(re.findall(r"\S+:\d+$", output, re.MULTILINE)) == {"script.py:3", "script.py:4"}


@pytest.mark.parametrize("root", ["pg.sqrt", "pg.compile(lambda x: pg.sqrt(x))"], ids=["uncompiled", "compiled"])
def test_the_same_ops_on_another_line_are_checked_and_blamed_there(check, root):
    script = f"print({root}(pg.asarray([1.0, 4])))\nprint({root}(pg.asarray([1.0, -4])))"
    status, output, _ = check("--device", "cpu", "script.py", script=script)
    assert status == 1 and re.search(r"^nonfinite: sqrt .*script\.py:3$", output, re.MULTILINE)


LATE_NAN = "step = pg.compile(lambda x: pg.sqrt(x) - 1)\nx = pg.asarray([200.0])\nfor _ in range(7): x = step(x)"


def test_a_late_nan_is_found_by_checking_again(check):
    assert check("script.py", script=LATE_NAN)[0] == 0
    status, output, _ = check("--every", "1", "--html", "out/a.html", "--reproducer", "out/a.py", "script.py")
    assert status == 1 and "nonfinite: sqrt" in output
    assert sorted(os.listdir("out")) == ["a.html", "a.py"]


def test_a_script_runs_as_under_python_and_leaves_no_trace(check, tmp_path):
    Path("folder").mkdir()
    Path("folder/its_neighbour.py").write_text("VALUE = -1.0")
    lines = [
        "import os, sys, its_neighbour, parigrad as pg",
        "os.chdir('folder')",
        "print(__name__, sys.argv[1:], 'é', os.environ['PARIGRAD_DEVICE'])",
        "print(pg.log(pg.asarray([its_neighbour.VALUE])))",
        "sys.exit(0)",
    ]
    Path("folder/my script.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    before = sys.argv[:], sys.path[:], os.getcwd(), os.environ.get("PARIGRAD_DEVICE")
    status, output, _ = check("--device", "cpu", "--html", "a.html", "folder/my script.py", "--help", "--html", "b")
    assert status == 1 and output.startswith("__main__ ['--help', '--html', 'b'] é cpu\n")
    assert f"my script.py:4\n    {lines[3]}\n" in output and "--html went to the script" in output
    assert (tmp_path / "a.html").is_file()
    assert (sys.argv, sys.path, os.getcwd(), os.environ.get("PARIGRAD_DEVICE")) == before


@pytest.mark.parametrize(
    "ending, status, words",
    [
        ("1 / 0", 1, 'script.py", line 3, in <module>'),
        ("pg.eval(pg.ones(2)[pg.asarray([5])].item())", 1, "raised IndexingError"),
        ("raise SystemExit(3)", 1, "exited with status 3"),
        ("raise SystemExit('no data')", 1, "no data"),
        ("raise KeyboardInterrupt", 130, "was interrupted"),
    ],
)
def test_a_failing_script_fails_the_check_and_what_ran_is_reported(check, ending, status, words):
    done = check("script.py", script=f"print(pg.ones(2) + 1)\n{ending}")
    assert done[0] == status and "No fault" in done[1] and words in done[2] and "runpy" not in done[2]


def test_a_script_that_checks_nothing_says_so(check):
    assert "nothing was checked" in check("script.py", script="pg.ones(2) + 1")[1]
    status, _, errors = check("script.py", script="def broken(:")
    assert status == 1 and "SyntaxError" in errors and "runpy" not in errors


def test_a_plan_that_cannot_be_checked_still_runs_and_is_no_pass(check, monkeypatch):
    monkeypatch.setattr(watching, "check_plan", lambda *arguments: 1 / 0)
    status, output, errors = check("script.py", script="print((pg.ones(2) + 1).tolist())")
    assert (status, output) == (1, "[2.0, 2.0]\n") and "1 plan could not be checked" in errors


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["absent.py"], "no such file"),
        (["."], "not a file"),
        ([""], "empty path"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--device", "tpu", "script.py"], "no device 'tpu'"),
        (["--device", "cpu", "--device", "cuda", "script.py"], "one default device"),
        (["--op", "nope"], "Use one of: abs, "),
        (["--full", "script.py"], "for the op table"),
        (["--every", "2"], "needs a script"),
        (["--every", "0", "script.py"], "1 or more"),
        (["--reproducer", "./script.py", "script.py"], "named twice"),
        (["--html", ".", "script.py"], "a folder"),
    ],
)
def test_a_bad_command_line_is_refused_before_anything_runs(check, arguments, words):
    status, output, errors = check(*arguments, script="print('ran')")
    assert status in (1, 2) and output == "" and words in errors and errors.count("\n") == 1
