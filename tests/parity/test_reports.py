"""A report's table, and the reproducers that it writes."""

import ast
import math
import runpy
import subprocess
import sys

import numpy as np
import pytest
from broken_kernels import broken_maximum
from op_table import cases

import parigrad as pg
from parigrad.backends import backend_for
from parigrad.compiler.lower import lower
from parigrad.core.dtypes import as_dtype
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import placeholder
from parigrad.parity.findings import Fault, KernelCheck
from parigrad.parity.listing import Listing
from parigrad.parity.report import Report, joined


def kernel(share=0.1, file="model.py"):
    return KernelCheck(("add", "exp", "exp"), file, 1, "float32[4]", 1e-7, share, math.inf, "")


def fault(number, file="model.py", detail="It is off."):
    return Fault("wrong", "exp", file, 1, number, ("exp",), detail)


def status_of(script):
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(script), run_name="__main__")
    return caught.value.code


def test_a_report_is_true_only_without_faults():
    good, bad = Report("cpu", [kernel()], []), Report("cpu", [kernel()], [fault(0)])
    assert good and good.ok and good.first_fault is None
    assert not bad and not bad.ok and bad.first_fault == fault(0)
    assert repr(bad) == "<Report: 1 fault in 1 kernel on cpu, first wrong: exp in kernel 0, at model.py:1>"
    assert str(good).splitlines() == [
        "kernel    error  of bound  drift  fault  ops          outputs     line",
        "     0  1.0e-07      0.10    inf         add, exp x2  float32[4]  model.py:1",
        "",
        "No fault in 1 kernel on cpu.",
    ]


def test_a_long_table_keeps_the_faults_and_the_kernels_nearest_their_bounds():
    lines = str(Report("cpu", [kernel(n / 1000) for n in range(500)], [fault(3)])).splitlines()
    assert [int(line.split()[0]) for line in lines[1:21]] == [3, *range(481, 500)]
    assert "wrong" in lines[1] and "480 other kernels" in lines[21]


def test_joined_reports_number_their_kernels_on():
    whole = joined([Report("cpu", [kernel()] * 2, []), Report("webgpu", [kernel()] * 3, [fault(1)])])
    assert (whole.device, len(whole.kernels), whole.first_fault.kernel) == ("cpu and webgpu", 5, 3)


def test_markup_and_control_characters_stay_text_in_the_table(tmp_path):
    file = tmp_path / "[red]\x1b[2J\n.py"
    file.write_text("y = x[bold]  # \x1b]0;title\x07 \u202e", encoding="utf-8")
    text = str(Report("cpu", [kernel(file=str(file))], [fault(0, str(file), "[/]\r")]))
    assert text.replace("\n", "").isprintable()
    assert text.count("[red]\\x1b[2J\\n.py:1") == 2
    assert "y = x[bold]  # \\x1b]0;title\\x07 \\u202e\n    [/]\\r" in text


def test_there_is_no_reproducer_without_a_fault_and_no_page_in_place_of_a_folder(tmp_path):
    with pytest.raises(pg.StateError, match="no fault"):
        Report("cpu", [], []).write_reproducer(tmp_path / "bug.py")
    with pytest.raises(pg.FileError, match="folder"):
        Report("cpu", [], []).write_html(tmp_path)


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16], ids=str)
def test_a_wrong_kernels_reproducer_fails_until_the_kernel_is_mended(device, dtype, tmp_path):
    x = pg.asarray(np.linspace(-1, 1, 35).reshape(5, 7), dtype)
    with broken_maximum():
        report = pg.check(lambda x: pg.maximum(x.T * 2, 0.5).sum(-1), x)
        report.write_reproducer(script := tmp_path / "bug.py")
        assert (report.first_fault.kind, status_of(script)) == ("wrong", 1)
    assert status_of(script) == 0
    assert len(script.read_text().splitlines()) < 60 and list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize(
    "kind, f, cure",
    [
        ("nonfinite", lambda x: pg.log(x - 5), ('Term("subtract"', 'Term("add"')),
        ("unstable", lambda x: (x + 1e7) - 1e7, ("10000000.0", "1.0")),
    ],
)
def test_a_formulas_reproducer_fails_until_the_formula_is_mended(device, kind, f, cure, tmp_path):
    report = pg.check(f, pg.asarray(np.linspace(0.1, 0.9, 50), pg.float32))
    report.write_reproducer(script := tmp_path / "bug.py")
    assert (report.first_fault.kind, status_of(script)) == (kind, 1)
    script.write_text(script.read_text().replace(*cure))
    assert status_of(script) == 0


def test_a_reproducer_with_large_data_runs_by_itself_wherever_it_is_moved(tmp_path):
    x = pg.asarray(np.random.default_rng(0).normal(size=20_000), pg.float32, device="cpu")
    pg.check(pg.sqrt, x).write_reproducer(tmp_path / "made" / 'it\'s "a" bug.py')
    folder = (tmp_path / "made").rename(tmp_path / "moved")
    data, script = sorted(folder.iterdir())
    assert data.name == 'it\'s "a" bug.data.npz' and script.stat().st_size < 3000
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and "nonfinite: sqrt" in done.stdout


def test_file_names_and_lines_cannot_become_code_in_a_reproducer(tmp_path):
    def written(name, comment):
        (file := tmp_path / name).write_text(f"f = lambda x: x ** 0.5  # {comment}", encoding="utf-8")
        report = pg.check(runpy.run_path(str(file))["f"], -pg.ones(3, device="cpu"))
        report.write_reproducer(script := tmp_path / "bug.py")
        return script.read_bytes()

    odd = written("a\nraise SystemExit(7)\r\"\"\"'''{x}\\.py", '""" \x0c \u2028 {0} \\')
    assert b"a\\nraise SystemExit(7)" in odd
    assert ast.dump(ast.parse(odd)) == ast.dump(ast.parse(written("plain.py", "")))


def test_every_ops_kernels_can_be_spelt_in_a_reproducer(device):
    backend, specs = backend_for(pg.zeros(0).device), {}
    for case in cases(lambda case: case.dtype is case.op.dtypes[0] and case.number == 0):
        inputs = [placeholder(ArrayType(x.shape, as_dtype(x.dtype)), backend.device) for x in case.inputs()]
        outputs = [x._value for x in case.apply(*map(pg.Array, inputs))]
        specs |= dict.fromkeys(step.spec for step in lower(ClosedGraph(inputs, outputs), backend.target).steps)
    listing, names = Listing(), {"np": np, "pg": pg}
    spelt = [listing.expression(spec) for spec in specs]
    exec("\n".join(listing.imports()), names)
    assert len(specs) > 100 and [repr(eval(text, names)) for text in spelt] == list(map(repr, specs))
