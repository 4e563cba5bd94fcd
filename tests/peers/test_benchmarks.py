"""The benchmark's rows run, and their contenders agree, on tiny workloads. Nothing here judges a time."""

import json
import sys
from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks.contenders import EAGER, FLOAT64, JAX
from benchmarks.results import OURS, Result
from benchmarks.rows import ROWS, Row, arrays, check, dispatch, matmul, memory, ranks, startup, step
from benchmarks.timing import take_turns
from benchmarks.workloads import Workload

TINY = Workload("tiny GPT", layers=1, width=32, heads=2, context=16, vocabulary=64, batch=2)
BRIEF = {"rounds": 1, "turn_seconds": 0.001}


def test_the_training_steps_agree():
    (result,) = step.run(TINY, peers=True, names=(EAGER, JAX), **BRIEF)
    assert result.problems == []
    assert set(result.figures) == {OURS, EAGER, JAX}


def test_the_bfloat16_training_steps_agree():
    (result,) = step.run(replace(TINY, bfloat16=True), peers=True, names=(EAGER,), **BRIEF)
    assert result.problems == []
    assert result.ratio is not None


def test_the_checked_step_agrees_with_the_float64_one():
    (result,) = check.run(TINY, peers=True, **BRIEF)
    assert result.problems == []
    assert set(result.figures) == {OURS, FLOAT64}


def test_the_array_work_agrees():
    results = [
        *arrays.run("cpu", 32, True, names=(arrays.NUMPY, EAGER, JAX), **BRIEF),
        *dispatch.run(True, 20, **BRIEF),
    ]
    assert [result.problems for result in results if result.ratio is None or result.problems] == []


def test_rows_in_fresh_processes_give_figures():
    results = [*startup.run(TINY, peers=False, warm_rounds=1), *memory.run(TINY, peers=False)]
    assert [(result.problems, OURS in result.figures) for result in results] == [([], True)] * 6


def test_two_ranks_agree_with_one():
    (result,) = ranks.run(TINY, peers=True, rounds=1, steps=2)
    assert result.problems == [] and result.ratio is not None


def test_the_command_prints_a_table_and_writes_json(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ROWS, "cpu-matmul", Row("cpu", lambda peers: matmul.run(peers, [(8, 8, 8)], **BRIEF)))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "cpu-matmul", "--no-peers", "--json", str(tmp_path / "out.json")])
    assert command.main() == 0
    assert "| cpu-matmul | 8×8×8 |" in capsys.readouterr().out
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["workload"] for result in results] == ["8×8×8", "geometric mean"]


def test_a_failing_peer_loses_no_other_figure():
    result = Result("work")
    take_turns(result, {OURS: lambda count: None, "broken": lambda count: 1 / 0}, **BRIEF)
    assert list(result.figures) == [OURS]
    assert result.problems == ["broken failed: ZeroDivisionError: division by zero"]


@pytest.mark.parametrize(("answer", "ratio"), [(1.0, 3.0), (1.1, None), (float("nan"), None)])
def test_the_ratio_is_to_the_fastest_peer_and_needs_agreement(answer, ratio):
    result = Result("work", figures={OURS: 1.0, "slow": 5.0, "fast": 3.0, "aside": 2.0}, asides=("aside",))
    result.check_agreement({OURS: [answer], "fast": [1.0]}, tolerance=1e-3)
    assert result.ratio == ratio
