"""A GPT's training step in the steady state, and on a GPU the memory that it takes."""

from contextlib import nullcontext
from functools import partial

from benchmarks.contenders import COMPILED, EAGER, GRAPHED, JAX, make_training
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns

CHECKED_STEPS = 6  # Enough to reach the replays of a CUDA graph.


def train(training, steps):
    for _ in range(steps):
        training.step()
    training.wait()


def run(workload, peers, names=None, **timing):
    on_gpu = workload.device != "cpu"
    names = names or ((EAGER, GRAPHED) if on_gpu else (EAGER, COMPILED, JAX))
    weights, batches = workload.weights(), workload.batches()
    speed, memory = Result(f"step of {workload}"), Result("its peak device memory", "bytes")
    runs, losses = {}, {}
    for name in (OURS, *names) if peers else (OURS,):
        with speed.attempt(name):
            training = make_training(name, workload, weights, batches)
            losses[name] = [float(training.step()) for _ in range(CHECKED_STEPS)]
            runs[name] = partial(train, training)
            if on_gpu:
                memory.figures[name] = training.peak_bytes()
    speed.check_agreement(losses, tolerance=5e-3 if workload.bfloat16 else 1e-4)  # bfloat16 keeps 8 bits.
    take_turns(speed, runs, **timing)
    yield speed
    if on_gpu:
        yield memory


def calls(workload):
    training = make_training(OURS, workload, workload.weights(), workload.batches())
    with (training.mode or nullcontext)():
        yield f"step of {workload}", partial(training.train, *next(training.batches))
