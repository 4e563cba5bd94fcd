"""A later process takes its executables from the disk, and never one that was made for something else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import parigrad as pg

# After the program, it prints what it computed, and how many plans and kernels it had to make.
FRAME = """
import hashlib, json, sys
import numpy as np
import parigrad as pg
import parigrad.nn.functional as F
made, shown = {"lower": 0, "build_kernel": 0}, []

def count(frame, event, _):
    if frame.f_code.co_name in made and frame.f_globals["__name__"].endswith((".lower", ".impl")):
        made[frame.f_code.co_name] += 1

def show(*arrays):
    shown.extend(hashlib.sha256(x.numpy().tobytes()).hexdigest() if x.size > 4 else x.tolist() for x in arrays)

def values(*shape):
    return pg.asarray(np.random.default_rng(len(shape)).normal(size=shape), pg.float32)

sys.settrace(count)
exec(compile(sys.argv[1], sys.argv[2], "exec"))
sys.settrace(None)
loaded = [name for name in sys.modules if name.startswith(("parigrad.compiler.passes.", "parigrad.library.matmul.cpu"))]
print(json.dumps({"shown": shown, "plans": made["lower"], "kernels": made["build_kernel"], "loaded": loaded}))
"""
TRAINING = """
from parigrad.models import GPT, GPTConfig
model, tokens = GPT(GPTConfig(1, 32, 2, 16, 50)), pg.arange(32).reshape(2, 16)
trainer = pg.Trainer(model, lambda model, x: F.cross_entropy(model(x).reshape(-1, 50), x.reshape(-1)))
shown += [trainer.step(tokens).loss for _ in range(3)]
show(*model.parameters().values())
"""
EVERY_KIND_OF_STEP = """
x = values(6, 8)
show(pg.scan(lambda h, row: (pg.tanh(h + row), h), x[0], x)[1], pg.sort(x), pg.linalg.inv(x[:, :6]))
show(pg.while_loop(lambda h: h.sum() < 99, lambda h: pg.cond(h[0] > 2, lambda: 2 * h, lambda: h + 1), abs(x[0])))
show(F.conv2d(values(1, 2, 6, 6), values(3, 2, 3, 3)), F.softmax(x.astype(pg.bfloat16)).astype(pg.float32))
show(pg.abs(pg.fft.fft(x)), F.linear(values(2, 64), pg.quantize(values(4, 64), "q8_0")))
"""
EVERY_LIBRARY_OP = """
from parigrad.parity.op_cases import every_case
cases = [x for x in every_case() if x.op.kind in ("composite", "opaque") and x.dtype is x.op.dtypes[0]]
for case in {x.op: x for x in cases}.values():
    inputs = [*map(pg.asarray, case.inputs())]
    results = case.apply(*inputs)
    if case.sample.smooth and inputs[0].dtype.kind == results[0].dtype.kind == "f":
        results += pg.vjp(lambda x: case.apply(x, *inputs[1:])[0], inputs[0])[1](results[0])
    pg.eval(results)
    show(*(pg.asarray(np.frombuffer(x.numpy().tobytes(), np.uint8)) for x in results))
"""
SMALL = "show(pg.compile(lambda x: (x * 3).sum(0))(pg.asarray(np.float32([[1, 2], [3, 4]]))))"


@pytest.fixture
def run(tmp_path):
    def in_new_process(program, file="program.py", device="cpu", **variables):
        settings = {"PARIGRAD_CACHE_DIR": str(tmp_path / "cache"), "PARIGRAD_DEVICE": device}
        command = [sys.executable, "-c", FRAME, program, file]
        done = subprocess.run(command, env=os.environ | settings | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return in_new_process


@pytest.mark.sampled(1)
@pytest.mark.parametrize("program", [TRAINING, EVERY_KIND_OF_STEP], ids=["training", "every kind of step"])
def test_a_warm_start_neither_plans_nor_builds_ir(program, run, device):
    cold, warm = (run("pg.random.seed(0)" + program, device=device) for _ in range(2))
    assert cold["plans"] and cold["kernels"]
    assert (warm["plans"], warm["kernels"], warm["shown"]) == (0, 0, cold["shown"])


@pytest.mark.sampled(0)
def test_every_library_op_runs_from_the_disk_without_its_lowering(run, device):
    cold, warm = (run(EVERY_LIBRARY_OP, device=device) for _ in range(2))
    assert len(cold["shown"]) > 50
    assert (warm["plans"], warm["kernels"], warm["shown"]) == (0, 0, cold["shown"])


def test_a_warm_start_does_not_import_the_passes(run):
    assert [bool(run(TRAINING)["loaded"]) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x * 3", "x * 4", [16, 24]),
        ("x * 3", "x + 3", [10, 12]),
        ("sum(0)", "sum(1)", [9, 21]),
        ("np.float32", "np.int32", [12, 18]),
        ("[3, 4]]", "[3, 4], [1, 1]]", [15, 21]),
        ("show(", "with pg.exact(): show(", [12, 18]),
    ],
)
def test_another_graph_gets_another_plan(old, new, expected, run):
    assert run(SMALL)["shown"] == [[12, 18]]
    changed = run(SMALL.replace(old, new))
    assert (changed["plans"], changed["shown"]) == (1, [expected])


def test_another_target_gets_another_plan(run):
    assert [run(SMALL, PARIGRAD_NUM_THREADS=threads)["plans"] for threads in "121"] == [1, 1, 0]


def test_an_edit_of_the_compiler_is_never_served_old_code(run, tmp_path):
    package = Path(shutil.copytree(Path(pg.__file__).parent, tmp_path / "edited" / "parigrad"))
    variables = {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    assert [run(SMALL, **variables)["plans"] for _ in range(2)] == [1, 0]
    with (package / "compiler" / "passes" / "fuse.py").open("a") as file:
        file.write("# An edit.\n")
    assert [run(SMALL, **variables)["plans"] for _ in range(2)] == [1, 0]
    # This process has imported the file as it was, so what it makes must not pass for the work of the new one.
    editing = f"open({str(package / 'graph' / 'node.py')!r}, 'a').write('# Another.')\n"
    assert [run(program, **variables)["plans"] for program in (editing + SMALL, SMALL, SMALL)] == [1, 1, 0]


def test_errors_name_the_lines_of_the_program_that_is_running(run):
    program = """
def pick(x, index):
    return pg.scan(lambda total, i: (total + x[i], None), x[0], index)[0] + x[index[:1]]
for index in [1, 9], [9, 1]:
    try:
        show(pg.compile(pick)(pg.asarray([1.0, 2.0]), pg.asarray(index)))
    except IndexError as error:
        shown.append(str(error))
"""
    first, moved = run(program, "first.py"), run("\n\n" + program, "moved.py")
    assert moved["plans"] == 0 and all("first.py:3" in message for message in first["shown"])
    assert moved["shown"] == [message.replace("first.py:3", "moved.py:5") for message in first["shown"]]


@pytest.mark.sampled(1)
def test_a_damaged_or_missing_entry_costs_only_time(run, tmp_path, device):
    expected = run(SMALL, device=device)["shown"]
    entries = sorted((tmp_path / "cache").glob("*.kernel"))
    assert len(entries) >= 2  # The executable, and its object code.
    for number, entry in enumerate(entries):
        entry.unlink() if number % 2 else entry.write_bytes(entry.read_bytes()[:-9] + bytes([1]) * 9)
        assert run(SMALL, device=device)["shown"] == expected
    mended = run(SMALL, device=device)
    assert (mended["plans"], mended["kernels"], mended["shown"]) == (0, 0, expected)


RECURRENCE = """
inputs = [values(1, 4, 2, 16) * 0.1] * 6
with pg.profile():
    show(pg.grad(lambda r: F.wkv7(r, *inputs[1:])[0].sum())(inputs[0]))
"""


def test_a_warm_start_knows_the_ops_that_only_lowering_makes(run):
    cold, warm = run(RECURRENCE), run(RECURRENCE)
    assert (warm["plans"], warm["shown"]) == (0, cold["shown"])


def test_the_command_line_does_not_import_the_passes(run):
    assert run("import parigrad.cli.main")["loaded"] == []
