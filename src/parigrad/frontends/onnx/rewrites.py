"""Replaces a chain of nodes by one that means the same and rounds less."""

from collections.abc import Sequence

from parigrad.frontends.onnx.program import OnnxStep
from parigrad.frontends.onnx.rules.table import RULES


def join_log_sum_exps(steps: Sequence[OnnxStep]) -> None:
    """A sum of exponentials rounds away the terms that decide a logarithm near zero. The first two nodes stay."""
    makers = {name: step for step in steps for name in step.outputs}

    def maker(step: OnnxStep, op: str) -> OnnxStep | None:
        found = makers.get(step.inputs[0])
        return found if found is not None and found.action is RULES[op] else None

    for step in steps:
        if step.action is RULES["Log"] and (total := maker(step, "ReduceSum")) and (exp := maker(total, "Exp")):
            step.action, step.attributes = RULES["ReduceLogSumExp"], total.attributes
            step.inputs = [*exp.inputs, *total.inputs[1:]]
