"""`pg.check` on one training step, against a float64 NumPy run of that step. The aim is a ratio above 1/30."""

from functools import partial

import parigrad as pg
from benchmarks.contenders import FLOAT64, make_training
from benchmarks.results import OURS, Result
from benchmarks.rows.step import train
from benchmarks.timing import take_turns

_COMPARED_STEPS = 3


def _check(training, times):
    """Each check traces and plans anew. Only its kernels are compiled already."""
    for _ in range(times):
        report = pg.check(training.train, *next(training.batches))
        if not report.ok:
            raise RuntimeError(f"a false alarm: {report.first_fault}")


def run(workload, peers, rounds=3, **timing):
    result, weights, batches = Result(f"check of a step of {workload}"), workload.weights(), workload.batches()
    runs, losses = {}, {}
    for name in (OURS, FLOAT64) if peers else (OURS,):
        with result.attempt(name):
            training = make_training(name, workload, weights, batches)
            losses[name] = [float(training.step()) for _ in range(_COMPARED_STEPS)]
            runs[name] = partial(_check if name == OURS else train, training)
    result.check_agreement(losses, tolerance=1e-4)
    take_turns(result, runs, rounds, **timing)
    yield result
