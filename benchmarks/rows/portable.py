"""A training step through Vulkan, against our own cuda on the same GPU."""

from dataclasses import replace
from functools import partial

from benchmarks.contenders import make_training
from benchmarks.results import OURS, Result
from benchmarks.rows.step import CHECKED_STEPS, train
from benchmarks.timing import take_turns


def against_ourselves(result, contenders, **timing):
    """Fills the result from workloads that differ only in how they run."""
    weights, batches, runs, losses = contenders[OURS].weights(), contenders[OURS].batches(), {}, {}
    for name, workload in contenders.items():
        with result.attempt(name):
            training = make_training(OURS, workload, weights, batches)
            losses[name] = [float(training.step()) for _ in range(CHECKED_STEPS)]
            runs[name] = partial(train, training)
    result.check_agreement(losses, tolerance=1e-4)
    take_turns(result, runs, **timing)
    return result


def run(workload, peers, reference="cuda", **timing):
    others = {f"{OURS} on {reference}": replace(workload, device=reference)} if peers else {}
    yield against_ourselves(Result(f"step of {workload}, on {workload.device}"), {OURS: workload} | others, **timing)
