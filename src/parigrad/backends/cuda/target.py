"""What the cuda back end takes from the compiler, and the source of each step. None of this needs a GPU."""

from typing import NamedTuple

from parigrad.backends.cuda.printer import print_kernel
from parigrad.compiler.plan import MAX_STEP_ARGUMENTS, Step
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.specs import Spec
from parigrad.library.impl import build_kernel
from parigrad.library.target import CUBLAS, CUDNN, Target

# The shared memory that one block may use, by compute capability.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
_MIN_SHARED_KIB = 48


def describe_gpu(major: int, shared_bytes: int) -> Gpu:
    """`major` is that of its compute capability."""
    return Gpu(shared_bytes, has_tensor_cores=major >= 8, has_wgmma=major == 9, has_dependent_launch=major >= 9)


def make_target(architecture: str, gpu: Gpu | None = None, has_cudnn: bool = False) -> Target:
    """For a compute capability such as "sm_90". By default `gpu` is what NVIDIA specifies for that."""
    if gpu is None:
        capability = int(architecture.removeprefix("sm_"))
        gpu = describe_gpu(capability // 10, _SHARED_KIB.get(capability, _MIN_SHARED_KIB) << 10)
    return Target("cuda", gpu, architecture, libraries=(CUBLAS, *[CUDNN] * has_cudnn), runs_side_by_side=True)


def table_sets(step: Step) -> int:
    """The sets of arguments that the step's kernel has room for: one or all, so that few variants are compiled."""
    return 1 if len(step.arguments) == 1 else MAX_STEP_ARGUMENTS // len(step.arguments[0])


class CudaSource(NamedTuple):
    text: str
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    sizes: tuple[int, ...]


def generate(spec: Spec, sets: int, target: Target) -> CudaSource:
    kernel, gpu = build_kernel(spec, target), target.gpu
    assert gpu is not None
    text = print_kernel(kernel, sets, gpu.has_dependent_launch)
    resources = kernel.programs, kernel.threads, kernel.shared_memory_bytes
    return CudaSource(text, f"{kernel.name}_kernel", *resources, kernel.sizes)
