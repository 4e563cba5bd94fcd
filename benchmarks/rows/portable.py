"""A training step through Vulkan, against our own cuda on the same GPU."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import make_training
from benchmarks.results import OURS, Result
from benchmarks.rows.step import CHECKED_STEPS, train
from benchmarks.timing import take_turns


def run(workload, peers, reference="cuda", **timing):
    weights, batches = workload.weights(), workload.batches()
    result, runs, losses = Result(f"step of {workload}, on {workload.device}"), {}, {}
    contenders = {OURS: workload, f"{OURS} on {reference}": replace(workload, device=reference)}
    for name in contenders if peers else (OURS,):
        with result.attempt(name):
            training = make_training(OURS, contenders[name], weights, batches)
            losses[name] = [float(training.step()) for _ in range(CHECKED_STEPS)]
            runs[name] = partial(train, training)
    result.check_agreement(losses, tolerance=1e-4)
    take_turns(result, runs, **timing)
    yield result
