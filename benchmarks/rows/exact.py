"""A training step in exact mode, against our own normal float32 on the same device."""

from dataclasses import replace

from benchmarks.results import OURS, Result
from benchmarks.rows.portable import against_ourselves


def run(workload, peers, **timing):
    contenders = {OURS: replace(workload, exact=True)} | ({f"{OURS} in normal mode": workload} if peers else {})
    yield against_ourselves(Result(f"step of {workload}, in exact mode"), contenders, **timing)
