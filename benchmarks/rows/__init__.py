"""The rows of the table. To add one, write a generator of `Result`s that takes `peers`, and list it here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import parigrad as pg
from benchmarks.rows import (
    arrays,
    attention,
    changing,
    check,
    corpus,
    decode,
    dispatch,
    exact,
    imported,
    inference,
    matmul,
    memory,
    norms,
    portable,
    quantized,
    ranks,
    rwkv,
    scaling,
    small_calls,
    startup,
    step,
    suite,
    uncompiled,
    vision,
)
from benchmarks.workloads import GPT2_ON_GPU, MEDIUM, MEDIUM_ON_GPU, MEDIUM_ON_VULKAN, SMALL, SMALL_ON_GPU


class Row(NamedTuple):
    """`calls` yields the work for `benchmarks.verify`, as titles and `partial`s, inside any mode that it needs.

    A row has none if it measures the start, the memory, the ranks, the threads or the check of a step like another
    row's, or if it runs an imported model.
    """

    device: str
    run: Callable
    calls: Callable | None = None


def _row(device, run, calls, *arguments):
    return Row(device, partial(run, *arguments), partial(calls, *arguments))


ROWS = {
    "cpu-matmul": Row("cpu", matmul.run, matmul.calls),
    "cpu-matmul-bfloat16": Row(
        "cpu", *(partial(f, shapes=matmul.BFLOAT16_SHAPES, dtype=pg.bfloat16) for f in (matmul.run, matmul.calls))
    ),
    "cpu-scaling": Row("cpu", scaling.run),
    "cpu-step": _row("cpu", step.run, step.calls, SMALL),
    "cpu-dispatch": Row("cpu", dispatch.run, dispatch.calls),
    "cpu-changing-batches": _row("cpu", changing.run, changing.calls, changing.ENCODER, "cpu"),
    "cpu-changing-graphs": _row("cpu", changing.run, changing.calls, changing.GRAPHS, "cpu"),
    "cpu-moving-slice": _row("cpu", changing.run, changing.calls, changing.SLICES, "cpu"),
    "cpu-replay-buffer": _row("cpu", changing.run, changing.calls, changing.REPLAY_BUFFER, "cpu"),
    "cpu-growing-context": _row("cpu", changing.run, changing.calls, changing.GROWING_CONTEXT, "cpu"),
    "cpu-policy": Row("cpu", small_calls.policy, small_calls.policy_calls),
    "cpu-call-overhead": Row("cpu", small_calls.overhead, small_calls.overhead_calls),
    "cpu-uncompiled-step": _row("cpu", uncompiled.run, uncompiled.calls, "cpu"),
    "cpu-arrays": _row("cpu", arrays.run, arrays.calls, "cpu", 4096),
    "cpu-channel-mix": _row("cpu", rwkv.channel_mix, rwkv.channel_mix_calls, "cpu"),
    "cpu-norm": _row("cpu", norms.run, norms.calls, "cpu", norms.CPU_SHAPES),
    "cpu-resnet-step": Row("cpu", vision.run, vision.calls),
    "cpu-exact": Row("cpu", partial(exact.run, MEDIUM), partial(step.calls, replace(MEDIUM, exact=True))),
    "cpu-ranks": Row("cpu", partial(ranks.run, SMALL)),
    "cpu-decode": Row("cpu", quantized.decode, quantized.decode_calls),
    "cpu-prefill": Row("cpu", quantized.prefill, quantized.prefill_calls),
    "cpu-check": Row("cpu", partial(check.run, SMALL)),
    "cpu-suite": _row("cpu", suite.run, suite.calls, "cpu"),
    "gpu-suite": _row("cuda", suite.run, suite.calls, "cuda"),
    "cpu-inference": Row("cpu", inference.run, inference.calls),
    "cpu-onnx": Row("cpu", imported.sentences),
    "cpu-torch-compile": Row("cpu", partial(imported.run, "cpu")),
    "gpu-torch-compile": Row("cuda", partial(imported.run, "cuda")),
    "gpu-small-step": _row("cuda", step.run, step.calls, SMALL_ON_GPU),
    "gpu-changing-batches": _row("cuda", changing.run, changing.calls, changing.ENCODER, "cuda"),
    "gpu-uncompiled-step": _row("cuda", uncompiled.run, uncompiled.calls, "cuda"),
    "gpu-gpt2-step": _row("cuda", step.run, step.calls, GPT2_ON_GPU),
    "gpu-arrays": _row("cuda", arrays.run, arrays.calls, "cuda", 8192),
    "gpu-norm": _row("cuda", norms.run, norms.calls, "cuda", norms.GPU_SHAPES),
    "gpu-attention": _row("cuda", attention.run, attention.calls, attention.WIDTHS),
    "gpu-attention-options": _row("cuda", attention.run, attention.calls, attention.OPTIONS),
    "gpu-channel-mix": _row("cuda", rwkv.channel_mix, rwkv.channel_mix_calls, "cuda"),
    "gpu-wkv7": Row("cuda", rwkv.wkv7, rwkv.wkv7_calls),
    "gpu-decode": _row("cuda", decode.run, decode.calls, "cuda", decode.LLAMA_1B),
    "gpu-exact": Row(
        "cuda", partial(exact.run, MEDIUM_ON_GPU), partial(step.calls, replace(MEDIUM_ON_GPU, exact=True))
    ),
    "vulkan-step": _row("cuda", portable.run, step.calls, MEDIUM_ON_VULKAN),
    "cpu-startup": Row("cpu", partial(startup.run, SMALL)),
    "gpu-startup": Row("cuda", partial(startup.run, GPT2_ON_GPU)),
    "memory": Row("cpu", partial(memory.run, SMALL)),
    "corpus-memory": Row("cpu", corpus.run),
}
