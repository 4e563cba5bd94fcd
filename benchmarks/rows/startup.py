"""The time from the start of a process to the end of its first training step."""

import compileall
import statistics
import tempfile

import parigrad
from benchmarks.contenders import COMPILED, JAX
from benchmarks.processes import import_in_process, train_in_process
from benchmarks.results import OURS, Result


def run(workload, peers, warm_rounds=3):
    on_gpu = workload.device != "cpu"
    cold = Result(f"first step of {workload}, caches empty", asides=(JAX,))
    warm = Result("the same with a warm cache")
    losses = {}
    # pip did this for the peers. It skips an editable install, and Python may have been told to write no bytecode.
    compileall.compile_dir(parigrad.__path__[0], quiet=2)

    def start_cold(name, caches):
        with cold.attempt(name):
            report = train_in_process(name, workload, caches=caches)
            cold.figures[name], losses[name] = report["ready_seconds"], report["loss"]

    with tempfile.TemporaryDirectory() as our_caches:
        # Without this, whoever starts first would pay for reading shared libraries from the disk.
        with cold.attempt("reading the libraries"):
            import_in_process("parigrad, torch" if peers else "parigrad")
        start_cold(OURS, our_caches)
        for name in ((COMPILED,) if on_gpu else (COMPILED, JAX)) if peers else ():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
                start_cold(name, caches)
        cold.check_agreement(losses, tolerance=0.05)  # Each library draws its own weights.
        yield cold

        starts = {OURS: lambda: train_in_process(OURS, workload, caches=our_caches)}
        if peers:
            starts["`import torch`"] = lambda: import_in_process("torch")
        samples = {}
        for name, start in list(starts.items()) * (1 if on_gpu else warm_rounds):
            with warm.attempt(name):
                seconds = start()["ready_seconds"]
                samples.setdefault(name, []).append(seconds)
        warm.figures = {name: statistics.median(seconds) for name, seconds in samples.items()}
        yield warm
