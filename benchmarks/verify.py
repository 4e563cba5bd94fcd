"""`python -m benchmarks.verify`: puts the work that the rows time through `pg.check`, a kernel at a time."""

import argparse
import sys
from dataclasses import replace
from functools import partial

import parigrad as pg
from benchmarks import machine
from benchmarks.results import OURS, Result
from benchmarks.rows import ROWS, arrays, decode, dispatch, matmul, norms, quantized, rwkv, step, vision
from benchmarks.workloads import GPT2_ON_GPU, MEDIUM, MEDIUM_ON_GPU, MEDIUM_ON_VULKAN, SMALL, SMALL_ON_GPU

# Each yields a title and a `partial`, and holds any mode that the call needs while it waits.
# The rows that are left out measure the start, the memory, the ranks or the check of a step like cpu-step's.
CALLS = {
    "cpu-matmul": matmul.calls,
    "cpu-step": partial(step.calls, SMALL),
    "cpu-dispatch": dispatch.calls,
    "cpu-arrays": partial(arrays.calls, "cpu", arrays.CPU_SIDE),
    "cpu-channel-mix": partial(rwkv.channel_mix_calls, "cpu"),
    "cpu-norm": partial(norms.calls, "cpu", norms.CPU_SHAPES),
    "cpu-resnet-step": vision.calls,
    "cpu-exact": partial(step.calls, replace(MEDIUM, exact=True)),
    "cpu-decode": quantized.decode_calls,
    "cpu-prefill": quantized.prefill_calls,
    "gpu-small-step": partial(step.calls, SMALL_ON_GPU),
    # Further layers repeat the same kernels on the same shapes.
    "gpu-gpt2-step": partial(step.calls, replace(GPT2_ON_GPU, name=f"two layers of {GPT2_ON_GPU.name}", layers=2)),
    "gpu-arrays": partial(arrays.calls, "cuda", arrays.GPU_SIDE),
    "gpu-norm": partial(norms.calls, "cuda", norms.GPU_SHAPES),
    "gpu-channel-mix": partial(rwkv.channel_mix_calls, "cuda"),
    "gpu-wkv7": rwkv.wkv7_calls,
    "gpu-decode": partial(decode.calls, "cuda", decode.LLAMA_1B),
    "gpu-exact": partial(step.calls, replace(MEDIUM_ON_GPU, exact=True)),
    "vulkan-step": partial(step.calls, MEDIUM_ON_VULKAN),
}


def is_clean(name):
    """Prints a line for each call of the row. An error ends that row alone."""
    outcome, verdicts = Result(name), []
    with outcome.attempt(OURS):
        for title, call in CALLS[name]():
            report = pg.check(partial(call.func, **call.keywords), *call.args)
            print(f"{name}: {title}: {report!r}", flush=True)
            verdicts.append(report.ok and bool(report.kernels))
    for problem in outcome.problems:
        print(f"{name}: {problem}", flush=True)
    return all(verdicts) and not outcome.problems


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify", description="Runs pg.check on the rows' work.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(CALLS)}; by default all that can run here")
    names = parser.parse_args().rows or [name for name in CALLS if pg.is_available(ROWS[name].device)]
    if unknown := [name for name in names if name not in CALLS]:
        parser.error(f"there is no row {unknown[0]!r} to check. Choose from {', '.join(CALLS)}.")
    machine.keep_freed_memory()
    if failed := [name for name in names if not is_clean(name)]:
        print(f"Not clean: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
