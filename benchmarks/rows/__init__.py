"""The rows of the table. To add one, write a generator of `Result`s that takes `peers`, and list it here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.rows import arrays, dispatch, matmul, memory, portable, startup, step
from benchmarks.workloads import GPT2_ON_GPU, MEDIUM_ON_VULKAN, SMALL, SMALL_ON_GPU


class Row(NamedTuple):
    device: str
    run: Callable


ROWS = {
    "cpu-matmul": Row("cpu", matmul.run),
    "cpu-step": Row("cpu", partial(step.run, SMALL)),
    "cpu-dispatch": Row("cpu", dispatch.run),
    "cpu-arrays": Row("cpu", partial(arrays.run, "cpu", 4096)),
    "gpu-small-step": Row("cuda", partial(step.run, SMALL_ON_GPU)),
    "gpu-gpt2-step": Row("cuda", partial(step.run, GPT2_ON_GPU)),
    "gpu-arrays": Row("cuda", partial(arrays.run, "cuda", 8192)),
    "vulkan-step": Row("cuda", partial(portable.run, MEDIUM_ON_VULKAN)),
    "cpu-startup": Row("cpu", partial(startup.run, SMALL)),
    "gpu-startup": Row("cuda", partial(startup.run, GPT2_ON_GPU)),
    "memory": Row("cpu", partial(memory.run, SMALL)),
}
