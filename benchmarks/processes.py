"""Trains in a fresh process, for the figures that only a whole process has: start-up time and peak memory."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders import make_training
from benchmarks.workloads import Workload

_CHECKOUT = Path(__file__).parent.parent
_MAX_SECONDS = 600
# Inductor keeps its precompiled headers under TMPDIR, whatever its own cache is.
_CACHES = ("PARIGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def report_of(code, caches):
    """Runs code that prints a JSON object last, in which `ready_at` is a time of day."""
    environment = dict(os.environ)
    for variable in _CACHES if caches else ():
        (folder := Path(caches, variable.lower())).mkdir(exist_ok=True)
        environment[variable] = str(folder)
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(_CHECKOUT)!r}); {code}"]
    start = time.time()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_MAX_SECONDS)
    if done.returncode:
        raise RuntimeError(f"exit code {done.returncode}: {done.stderr[-180:]}")
    report = json.loads(done.stdout.splitlines()[-1])
    return report | {"ready_seconds": report["ready_at"] - start}


def train_in_process(name, workload, steps=1, caches=None):
    """Gives `ready_seconds` to the end of the first step, its `loss`, later ones' `step_seconds`, and `peak_bytes`.

    With `caches`, every compiler keeps its cache in that folder.
    """
    return report_of(f"import {__name__} as p; p.train_here({name!r}, {vars(workload)!r}, {steps})", caches)


def import_in_process(module):
    code = f"import {module}, time; print('{{\"ready_at\": %f}}' % time.time())"
    return report_of(code, None)


def command_in_process(arguments, caches):
    """Gives `ready_seconds` to the end of a `parigrad` command, and `peak_bytes`."""
    return report_of(f"import {__name__} as p; p.command_here({arguments!r})", caches)


def command_here(arguments):
    from parigrad.cli.main import main

    if status := main(arguments):
        sys.exit(status)
    print(json.dumps({"ready_at": time.time(), "peak_bytes": _peak_bytes()}))


def train_here(name, fields, steps):
    workload = Workload(**fields)
    training = make_training(name, workload, None, workload.batches())
    loss = float(training.step())
    training.wait()
    report, seconds = {"ready_at": time.time(), "loss": loss}, []
    for _ in range(steps - 1):
        start = time.perf_counter()
        training.step()
        training.wait()
        seconds.append(time.perf_counter() - start)
    print(json.dumps(report | {"step_seconds": statistics.median(seconds or [0]), "peak_bytes": _peak_bytes()}))


def _peak_bytes():
    # On Linux `ru_maxrss` starts from the parent's peak, so it comes second.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
