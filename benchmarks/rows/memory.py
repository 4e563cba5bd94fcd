"""The peak host memory of a training process, and how our costs grow with ten times the layers."""

import tempfile
from dataclasses import replace

from benchmarks.contenders import COMPILED, EAGER
from benchmarks.processes import train_in_process
from benchmarks.results import OURS, Result

_STEPS = 6
_COSTS = {
    "ready_seconds": ("first step, caches empty", "seconds"),
    "step_seconds": ("step", "seconds"),
    "peak_bytes": ("peak host memory", "bytes"),
}


def _our_costs(workload):
    with tempfile.TemporaryDirectory() as caches:
        return train_in_process(OURS, workload, _STEPS, caches)


def run(workload, peers):
    shallow = _our_costs(workload)
    memory = Result(f"peak host memory of {workload}", "bytes", {OURS: shallow["peak_bytes"]})
    for name in (EAGER, COMPILED) if peers else ():
        with memory.attempt(name):
            memory.figures[name] = train_in_process(name, workload, _STEPS)["peak_bytes"]
    yield memory
    layers = 10 * workload.layers
    deep = _our_costs(replace(workload, layers=layers))
    for cost, (title, unit) in _COSTS.items():
        figures = {OURS: deep[cost], f"ten times ours at {workload.layers} layers": 10 * shallow[cost]}
        yield Result(f"{layers} layers: {title}", unit, figures)
