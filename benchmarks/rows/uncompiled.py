"""Training steps without `compile`, in which each op is recorded and differentiated anew."""

from functools import partial

import numpy as np

from benchmarks.contenders import plain
from benchmarks.contenders.suite import SUITE
from benchmarks.results import Result
from benchmarks.timing import time_each_step


def _workloads(device):
    """Each has a title, a model, a batch, and whether it runs under bfloat16 autocast."""
    generator = np.random.default_rng(0)
    labels = partial(generator.integers, 0, plain.CLASSES)
    tokens = generator.integers(0, plain.TOKENS, (16, 32))
    yield "uncompiled step of a small encoder, batch 16×32", plain.encoder, (labels(16), tokens), False
    for model in SUITE.values() if device != "cpu" else ():
        title = f"uncompiled step of {model.title}, batch {model.batch}, bfloat16"
        yield title, model.build, model.batch_of(generator, device), True


def _step(library, build, batch, bfloat16):
    return partial(library.training_step(build, bfloat16), *map(library.array, batch))


def _read(step, _):
    return step().item()


def run(device, peers, steps=200, max_seconds=30.0):
    for title, build, batch, bfloat16 in _workloads(device):
        half, whole = Result(title), Result("the whole run, with compiling")
        libraries = plain.libraries(device, peers, compiled=False)
        runs = {name: partial(_read, _step(library, build, batch, bfloat16)) for name, library in libraries.items()}
        losses = time_each_step(half, whole, runs, steps, max_seconds)
        half.check_agreement({name: x[:2] for name, x in losses.items()}, tolerance=5e-2 if bfloat16 else 1e-3)
        whole.agrees = half.agrees
        yield from (half, whole)


def calls(device):
    for title, *workload in _workloads(device):
        yield title, _step(plain.Parigrad(device, compiled=False), *workload)
