"""`pg.check` finds a pass that changes a program, names it and the user's line, and accuses no pass that is right."""

import contextlib
import linecache
import runpy
import tracemalloc

import numpy as np
import pytest
from planted_faults.passes import FAULTS, shares
from random_programs.exact import NonFiniteProgram
from random_programs.networks import Network
from random_programs.trials import inputs_of
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim
from parigrad.cli.main import main
from parigrad.compiler import pipeline, verifier
from parigrad.parity import checking
from parigrad.parity.report import Report


def assert_found(planted):
    with planted.planted():
        report = pg.check(planted.program, *planted.arguments())
    (fault,) = report.faults
    assert fault.kind == "miscompiled" and f"The pass '{planted.pass_name}' " in fault.detail
    assert ("breaks a rule" in fault.detail) == planted.is_malformed, fault.detail
    assert linecache.getline(fault.file, fault.line).endswith("# Here.\n"), fault
    assert f"miscompiled: {fault.op} in kernel {fault.kernel}" in str(report) and report.kernels[fault.kernel]


def on_its_device(planted):
    return simulated_cuda() if planted.on_gpu else pg.default_device("cpu")


@pytest.fixture
def passes_alone(monkeypatch):
    """The kernels have checks and tests of their own, and need not be compiled here."""
    monkeypatch.setattr(checking, "_check", lambda start, backend, **_: Report(backend.device, [], []))


def test_every_pass_has_a_fault_planted_in_it():
    assert {planted.pass_name for planted in FAULTS.values()} == {*(each.name for each in pipeline.PASSES), "link"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_traced_to_its_pass_and_line(name):
    with on_its_device(FAULTS[name]):
        assert_found(FAULTS[name])


@pytest.mark.parametrize("name", ["a negation is dropped", "a column sum changes its type", "two arrays share a place"])
@pytest.mark.sampled(1)
def test_a_planted_fault_is_found_on_every_device(name, device):
    assert_found(FAULTS[name])


@pytest.mark.parametrize("name", [name for name, planted in FAULTS.items() if planted.is_malformed])
def test_the_verifier_stops_a_malformed_plan_in_any_test(name):
    planted = FAULTS[name]
    with on_its_device(planted), planted.planted(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "run_pass", verifier.run_verified)
        with pytest.raises(verifier.MalformedError, match=f"in the pass '{planted.pass_name}'"):
            pg.eval(planted.program(*planted.arguments()))


def test_the_verifier_stops_a_launch_that_comes_before_its_operand(on_cpu, monkeypatch):
    monkeypatch.setattr(pipeline, "await_collectives", lambda launches, _: launches[::-1])
    with pytest.raises(verifier.MalformedError, match="in the pass 'await'.* is read before a step has made it"):
        pg.check(lambda x: pg.cumsum(pg.cumsum(x, 0), 1), pg.ones((3, 3)))


def test_the_tests_verify_every_pass():
    assert pipeline.run_pass is verifier.run_verified


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["a sum is flattened", "a column sum changes its type", "columns are summed as rows"])
def test_the_command_names_the_pass_and_the_line_of_a_script(name, is_compiled, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(
        "import numpy as np\nimport parigrad as pg\n"
        "def shares(x):\n    totals = x.sum(0)\n    return x / totals\n"
        + "shares = pg.compile(shares)\n"
        * is_compiled
        + "for rows in 400, 401, 402:\n"
        "    pg.eval(shares(pg.asarray(np.tile(np.arange(1, 101, dtype=np.float32), (rows, 1)))))\n"
    )
    arguments = ["check", "--device", "cpu", "--html", str(page := tmp_path / "page.html"), str(script)]
    with FAULTS[name].planted():
        assert main(arguments) == 1
    output, errors = capsys.readouterr()
    assert output.count(f"at {script}:4\n    totals = x.sum(0)\n    The pass '{FAULTS[name].pass_name}'") == 3
    assert "3 faults in" in output and "could not be checked" not in errors
    assert '<b class="kind">miscompiled</b>' in page.read_text()


def test_a_run_of_new_shapes_is_checked_to_the_end(device, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(
        "import numpy as np\nimport parigrad as pg\nfor rows in 70, 71, 72:\n"
        "    x = pg.asarray(np.tile(np.arange(1, 101, dtype=np.float32), (rows, 1)))\n"
        "    np.testing.assert_allclose(x / x.sum(0), 1 / rows, 1e-6)\n"
    )
    assert main(["check", "--device", device, str(script)]) == 0
    assert "3 plans checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["a negation in a loop is dropped", "state goes to the wrong array", "the wrong part is taken"]
)
def test_a_reproducer_fails_until_the_pass_is_mended(name, on_cpu, tmp_path):
    def status():
        return runpy.run_path(str(tmp_path / "bug.py"))["main"]()

    planted = FAULTS[name]
    with planted.planted():
        pg.check(planted.program, *planted.arguments()).write_reproducer(tmp_path / "bug.py")
        assert status() == 1
    assert status() == 0


@pytest.mark.parametrize("dtype", [None, pg.bfloat16], ids=str)
def test_a_fault_deep_in_a_training_step_is_found_in_its_state(dtype, on_cpu):
    def step(x):
        with pg.autocast(dtype):
            optimizer.step(pg.grad(lambda model: shares(model(x).astype(pg.float32) ** 2 + 1).std())(model))

    pg.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 100), nn.GELU(), nn.LayerNorm(100), nn.Linear(100, 100))
    optimizer, x = optim.AdamW(model.parameters()), pg.random.normal((400, 8))
    pg.eval(model, x)
    with FAULTS["columns are summed as rows"].planted():
        fault = pg.check(step, x).first_fault
    assert fault.kind == "miscompiled" and "The pass 'column_sums' changes updated state" in fault.detail


@pytest.mark.parametrize("fill", [-1e12, float(np.finfo(np.float32).min), -np.inf])
@pytest.mark.parametrize("then", [pg.positive, F.log_softmax, lambda x: x.sum(1)], ids=["masked", "softmax", "summed"])
def test_a_masks_filler_hides_no_fault_beside_it(fill, then, on_cpu):
    def f(x):
        return then(pg.where(pg.tril(pg.ones(x.shape, pg.bool), 8), pg.maximum(x, 0), fill))

    x = pg.asarray(np.random.default_rng(0).standard_normal((12, 20)), pg.float32)
    assert all(fault.kind == "nonfinite" for fault in pg.check(f, x).faults)
    with FAULTS["hoisting changes an op"].planted():
        assert pg.check(f, x).first_fault.kind == "miscompiled"


def _centered(x):
    return x - x.mean(0)


def _chaotic(x):
    return pg.scan(lambda y, _: (3.9 * (z := y.mean(0) + 0 * y) * (1 - z), None), abs(x) % 1, pg.arange(90))[0]


def _equal_totals(x):
    """The same sum, in as many orders as there are rows."""
    return x[0][(pg.arange(x.shape[1]) + pg.arange(40)[:, None] * 7) % x.shape[1]].sum(1)


# On these the order of a sum, or a rounded constant, decides much or all of the result.
DELICATE = {
    "a true zero": lambda x: _centered(x).sum(0),
    "the sign of a true zero": lambda x: pg.sign(_centered(x).sum(0)),
    "a test for a true zero": lambda x: _centered(x).sum(0) == 0,
    "a pole at a true zero": lambda x: (1 / _centered(x).sum(0) ** 2, pg.log(_centered(x).sum())),
    "equal sums": lambda x: (x.sum(0).sum() == x.sum(), F.softmax(x, 0).sum(0) != 1, pg.floor(F.softmax(x, 0).sum(0))),
    "ties in a sort": lambda x: (pg.argsort(_equal_totals(x)), pg.argmax(_equal_totals(x))),
    "a gradient at ties": pg.grad(lambda x: _equal_totals(x).max()),
    "huge terms that cancel": lambda x: pg.concat([x * 1e30, x, x * -1e30]).sum(0),
    "chaos": _chaotic,
    "an ill-conditioned system": lambda x: pg.linalg.solve(
        (y := x[:, :4].astype(pg.float32))[:9] @ y.T @ y @ y[:9].T, x[:9, 0].astype(pg.float32)
    ),
    "the tail of gelu": lambda x: (pg.log(-F.gelu(x - 9)), F.gelu(x - 9, approximate="tanh") < 0),
    "two forms of gelu": lambda x: (F.gelu(x) - x * (1 + pg.erf(x / 2**0.5)) / 2).sum(),
    "the phase of a true zero": lambda x: pg.angle(pg.fft.fft(pg.ones(1009) * x[0, 0].astype(pg.float32))),
    "the sign of a zero": lambda x: (1 / (x.T * -0.0 @ abs(x)), pg.signbit((x * 0).max(0)), 1 / (-abs(x) * 0).sum(0)),
    "a product that overflows in some orders": lambda x: pg.concat([abs(x) + 9, 1 / (abs(x) + 9)]).prod(0),
    "NaN in a transform": lambda x: pg.fft.fft(pg.log(x[:37].astype(pg.float32) + 3), axis=0),
    "infinity in layers": lambda x: [f(1 / pg.floor(x)) for f in (F.gelu, F.softmax, F.layer_norm, pg.cumsum)],
    "NaN in attention": lambda x: F.attention(*[pg.log(x[:64, :48] + 3).reshape(1, 64, 2, 24)] * 3, causal=True),
    "infinity in a convolution": lambda x: F.conv1d(x[None, :8], 1 / pg.floor(x[:32, :3]).reshape(4, 8, 3), padding=2),
    "random numbers": lambda x: pg.floor(pg.random.normal(x.shape, key=pg.random.key(0)) * 1000) + F.dropout(x, 0.5),
}


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16, pg.float64], ids=str)
@pytest.mark.parametrize("name", DELICATE)
def test_a_delicate_program_is_not_taken_for_miscompiled(name, dtype, device, passes_alone):
    x = pg.asarray(np.random.default_rng(0).standard_normal((1031, 90)).astype(dtype))
    for is_exact in (False, True)[: 1 + (device != "webgpu" and "system" not in name)]:
        with pg.exact() if is_exact else contextlib.nullcontext():
            assert pg.check(DELICATE[name], x).first_fault is None


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_is_not_taken_for_miscompiled(seed, device, passes_alone):
    program, network = NonFiniteProgram(seed), Network(seed, most=1 << 16)
    assert pg.check(lambda *inputs: [*program.run(inputs).values()], *inputs_of(program)).first_fault is None
    inputs = [pg.asarray(network.values[x].astype(network.dtype)) for x in network.inputs]
    assert pg.check(network.run, *inputs, grad=True).first_fault is None


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_bad_index_is_an_error_and_no_fault_of_the_compiler(in_loop, device):
    def step(table, total, rows):
        table[rows] = 5.0
        total[...] = total + (pg.scan(lambda _, row: (_, table[row]), 0.0, rows)[1] if in_loop else table[rows]).sum()

    assert pg.check(step, pg.ones((4, 3)), pg.ones(()), pg.asarray([1, 3]))
    with pytest.raises(IndexError, match="index 9"):
        pg.check(step, pg.ones((4, 3)), pg.ones(()), pg.asarray([1, 9]))


def test_the_recorded_graph_holds_neither_all_its_values_nor_all_scores(on_cpu, passes_alone):
    def f(x):
        for _ in range(40):
            x = pg.cumsum(pg.tanh(x), 3)
        return F.attention(x, x, x, causal=True)

    pg.eval(x := pg.random.normal((4, 256, 16, 8)))
    pg.check(pg.tanh, x)
    tracemalloc.start()
    try:
        assert pg.check(f, x).ok
        assert tracemalloc.get_traced_memory()[1] < 24 * 8 * x.size
    finally:
        tracemalloc.stop()
