"""A small Llama's training step on all cores, against the same on two. The ratio is the speed-up."""

import json
import os
import time
from functools import partial
from unittest import mock

from benchmarks.contenders.suite import SUITE, llama
from benchmarks.processes import report_of
from benchmarks.results import OURS, Result
from benchmarks.rows import suite
from benchmarks.timing import take_turns
from parigrad.core.host import thread_count

SMALL_LLAMA = SUITE["llama"]._replace(build=partial(llama, layers=4, width=256), on_cpu=(16, 128))


def training_step():
    with mock.patch.dict(SUITE, llama=SMALL_LLAMA):
        return suite.training_step(OURS, "llama", "cpu")


def time_here():
    step, result = training_step(), Result("")
    losses = [step().item() for _ in range(3)]
    take_turns(result, {OURS: partial(suite.train, step, "cpu")})
    print(json.dumps({"ready_at": time.time(), "losses": losses, "seconds": result.figures[OURS]}))


def run(peers):
    """Each count has a process of its own, since the pool is made once."""
    result, losses = Result(f"step of a small Llama on {thread_count()} threads"), {}
    for name, threads in {OURS: thread_count(), "parigrad on 2 threads": 2}.items():
        with result.attempt(name), mock.patch.dict(os.environ, PARIGRAD_NUM_THREADS=str(threads)):
            report = report_of(f"import {__name__} as row; row.time_here()", None)
            result.figures[name], losses[name] = report["seconds"], report["losses"]
    result.check_agreement(losses, tolerance=0)
    yield result
