"""The benchmark's rows run, and their contenders agree, on tiny workloads. Nothing here judges a time."""

import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks.contenders import EAGER, FLOAT64, JAX, plain
from benchmarks.results import OURS, Result
from benchmarks.rows import (
    ROWS,
    Row,
    arrays,
    changing,
    check,
    dispatch,
    matmul,
    memory,
    ranks,
    small_calls,
    startup,
    step,
    uncompiled,
)
from benchmarks.timing import take_turns, time_each_step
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


@pytest.mark.parametrize("name", ["ENCODER", "GRAPHS", "SLICES", "REPLAY_BUFFER", "GROWING_CONTEXT"])
def test_the_loops_with_changing_sizes_agree(name):
    results = changing.run(getattr(changing, name)._replace(steps=2), "cpu", peers=True)
    assert [(result.problems, result.ratio is None) for result in results] == [([], False)] * 2


def test_the_uncompiled_steps_and_the_small_calls_agree():
    results = [
        *uncompiled.run("cpu", True, steps=2),
        *small_calls.policy(True, **BRIEF),
        *small_calls.overhead(True, **BRIEF),
    ]
    assert [(result.problems, result.ratio is None) for result in results] == [([], False)] * 5


def test_the_bottleneck_networks_agree():
    build = partial(plain.resnet50, stages=(1, 1), width=4)
    images = np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)
    ours, theirs = (x.model(build)(x.array(images)).tolist() for x in plain.libraries("cpu", True, False).values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_run_that_is_cut_short_is_as_short_for_the_peers():
    half, whole = Result("work"), Result("all")
    assert time_each_step(half, whole, {OURS: abs, "peer": abs}, 100, -1) == {OURS: [0, 1], "peer": [0, 1]}
    assert half.workload == "work; the second half of 2 steps, cut short of 100"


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
