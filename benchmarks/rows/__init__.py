"""The rows of the table. To add one, write a generator of `Result`s that takes `peers`, and list it here.

Give `benchmarks.verify` its calls too.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.rows import (
    arrays,
    check,
    corpus,
    decode,
    dispatch,
    exact,
    matmul,
    memory,
    norms,
    portable,
    quantized,
    ranks,
    rwkv,
    startup,
    step,
    vision,
)
from benchmarks.workloads import GPT2_ON_GPU, MEDIUM, MEDIUM_ON_GPU, MEDIUM_ON_VULKAN, SMALL, SMALL_ON_GPU


class Row(NamedTuple):
    device: str
    run: Callable


ROWS = {
    "cpu-matmul": Row("cpu", matmul.run),
    "cpu-step": Row("cpu", partial(step.run, SMALL)),
    "cpu-dispatch": Row("cpu", dispatch.run),
    "cpu-arrays": Row("cpu", partial(arrays.run, "cpu", arrays.CPU_SIDE)),
    "cpu-channel-mix": Row("cpu", partial(rwkv.channel_mix, "cpu")),
    "cpu-norm": Row("cpu", partial(norms.run, "cpu", norms.CPU_SHAPES)),
    "cpu-resnet-step": Row("cpu", vision.run),
    "cpu-exact": Row("cpu", partial(exact.run, MEDIUM)),
    "cpu-ranks": Row("cpu", partial(ranks.run, SMALL)),
    "cpu-decode": Row("cpu", quantized.decode),
    "cpu-prefill": Row("cpu", quantized.prefill),
    "cpu-check": Row("cpu", partial(check.run, SMALL)),
    "gpu-small-step": Row("cuda", partial(step.run, SMALL_ON_GPU)),
    "gpu-gpt2-step": Row("cuda", partial(step.run, GPT2_ON_GPU)),
    "gpu-arrays": Row("cuda", partial(arrays.run, "cuda", arrays.GPU_SIDE)),
    "gpu-norm": Row("cuda", partial(norms.run, "cuda", norms.GPU_SHAPES)),
    "gpu-channel-mix": Row("cuda", partial(rwkv.channel_mix, "cuda")),
    "gpu-wkv7": Row("cuda", rwkv.wkv7),
    "gpu-decode": Row("cuda", partial(decode.run, "cuda", decode.LLAMA_1B)),
    "gpu-exact": Row("cuda", partial(exact.run, MEDIUM_ON_GPU)),
    "vulkan-step": Row("cuda", partial(portable.run, MEDIUM_ON_VULKAN)),
    "cpu-startup": Row("cpu", partial(startup.run, SMALL)),
    "gpu-startup": Row("cuda", partial(startup.run, GPT2_ON_GPU)),
    "memory": Row("cpu", partial(memory.run, SMALL)),
    "corpus-memory": Row("cpu", corpus.run),
}
