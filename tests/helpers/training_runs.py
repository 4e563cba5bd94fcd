"""A tiny job for `parigrad train`, a way to start it in new processes, and readers of what it leaves."""

import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

TEXT = "".join(f"{n} squared is {n * n}.\n" for n in range(300))
JOB = ["text.txt", "--layers", "1", "--width", "32", "--heads", "2", "--context", "16", "--batch", "8"]


def records_in(output):
    return [json.loads(line) for line in output.splitlines()]


def started(*arguments, launcher=(), **options):
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits that it is ignored.
    command = [*launcher, sys.executable, "-m", "parigrad", "train", "--json", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | {"preexec_fn": heed_ctrl_c} | options)


def checkpoints_in(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def logged(folder):
    return [(x["step"], x["loss"]) for x in records_in(Path(folder, "metrics.jsonl").read_text())]


def result(records):
    return {name: value for name, value in records[-1].items() if name != "out"}


def losses(records):
    return [record["loss"] for record in records if "loss" in record]
