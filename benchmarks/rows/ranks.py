"""Two ranks of one thread against one such rank, each with a whole batch of its own."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import parigrad as pg
from benchmarks.results import OURS, Result
from benchmarks.workloads import LR, Workload
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss

_CHECKOUT = Path(__file__).parent.parent.parent
_WARM_STEPS = 3


def run(workload, peers, rounds=3, steps=20):
    result = Result(f"each batch of {workload}, on two ranks of one thread")
    sizes = {OURS: 2} | ({f"{OURS} on one rank": 1} if peers else {})
    samples, losses = {name: [] for name in sizes}, {}
    for _ in range(rounds):
        for name, size in sizes.items():
            seconds, losses[name] = _launch(size, workload, steps)
            samples[name].append(seconds / size)
    result.check_agreement(losses, tolerance=1e-4)
    result.figures |= {name: statistics.median(seconds) for name, seconds in samples.items()}
    yield result


def _launch(size, workload, steps):
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if mpiexec is None:
        raise RuntimeError("mpiexec is missing. Run: pip install mpi4py mpich")
    code = f"import {__name__} as row; row.train_here({vars(workload)!r}, {steps})"
    environment = os.environ | {"PARIGRAD_NUM_THREADS": "1", "PARIGRAD_DEVICE": workload.device}
    command = [
        mpiexec,
        "-n",
        str(size),
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(_CHECKOUT)!r}); {code}",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"exit code {done.returncode}: {done.stderr[-180:]}")
    return json.loads(done.stdout.splitlines()[-1])


def train_here(fields, steps):
    """All ranks get the same batches, so that the losses must be those of one rank."""
    workload = Workload(**fields)
    model = GPT(GPTConfig(workload.layers, workload.width, workload.heads, workload.context, workload.vocabulary))
    model.load_state_dict(workload.weights())
    trainer = pg.Trainer(model, next_token_loss, lr=LR)
    losses, seconds = [], []
    for batch in workload.batches(_WARM_STEPS + steps):
        start = time.perf_counter()
        losses.append(trainer.step(*batch).loss)
        seconds.append(time.perf_counter() - start)
    if pg.distributed.rank() == 0:
        print(json.dumps([statistics.median(seconds[_WARM_STEPS:]), losses]))
