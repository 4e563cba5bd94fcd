"""A seeded share of ONNX's own node tests."""

import runpy
from pathlib import Path

import numpy as np

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "onnx_node_tests.py"))


def test_most_pass_and_none_is_wrong(on_cpu):
    outcomes = {case.name: SCRIPT["outcome"](case) for case in SCRIPT["node_tests"](share=0.15)}
    assert not {name: detail for name, (kind, detail) in outcomes.items() if kind in ("wrong", "failed")}
    assert sum(kind == "passed" for kind, _ in outcomes.values()) >= 0.85 * len(outcomes) > 100


def test_a_wrong_rule_is_counted_as_wrong(on_cpu, monkeypatch):
    from parigrad.frontends.onnx.rules.table import RULES

    (case,) = (case for case in SCRIPT["node_tests"]() if case.name == "test_sin")
    assert SCRIPT["outcome"](case)[0] == "passed"
    monkeypatch.setattr(RULES["Sin"], "function", np.cos)
    assert SCRIPT["outcome"](case)[0] == "wrong"
