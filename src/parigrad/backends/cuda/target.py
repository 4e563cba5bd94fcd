"""What the cuda back end takes from the compiler, and the source of each step. None of this needs a GPU."""

from collections.abc import Callable
from typing import NamedTuple

from parigrad.backends.cuda import convolution
from parigrad.backends.cuda.printer import print_kernel
from parigrad.compiler.passes.horizontal_fusion import MAX_ARGUMENTS
from parigrad.compiler.plan import Step
from parigrad.core.dtypes import float32, float64, widened
from parigrad.graph.op import Node
from parigrad.ir.gpu.hardware import VECTOR_BYTES, Gpu
from parigrad.ir.gpu.tiles import uses_tensor_cores
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call, Spec
from parigrad.library.attention.gpu import WIDEST_HEAD
from parigrad.library.convolution.vendor import LIBRARY_CONVOLUTION
from parigrad.library.gpu_templates import TEMPLATES, build_kernel
from parigrad.library.lowered import is_ordered
from parigrad.library.matmul.op import MATMUL
from parigrad.library.target import Target


class Matrices(NamedTuple):
    """A layout as cuBLASLt takes it."""

    by_rows: bool
    leading: int
    batch_stride: int


def as_matrices(layout: Layout) -> Matrices | None:
    (rows, columns), (row_stride, column_stride) = layout.shape[-2:], layout.strides[-2:]
    batch = Layout(layout.shape[:-2], layout.strides[:-2]).runs() or [(1, 0)]
    if len(batch) > 1 or batch[0][1] < 0:
        return None
    if column_stride == 1 and row_stride >= columns:
        return Matrices(True, row_stride, batch[0][1])
    return Matrices(False, column_stride, batch[0][1]) if row_stride == 1 and column_stride >= rows else None


def _reads_layout(node: Node, position: int, layout: Layout) -> bool:
    if node.op is LIBRARY_CONVOLUTION:
        return layout.is_whole(layout.size)
    if node.op is not MATMUL or is_ordered(node):
        return True
    is_aligned = layout.offset * node.dtype.itemsize % VECTOR_BYTES == 0
    return is_aligned and (layout.strides == (1,) if position == 2 else as_matrices(layout) is not None)


def describe_gpu(major: int, shared_bytes: int) -> Gpu:
    """`major` is that of its compute capability."""
    return Gpu(shared_bytes, has_tensor_cores=major >= 8, has_wgmma=major == 9, has_dependent_launch=major >= 9)


def make_target(gpu: Gpu, cudnn_accepts: Callable[[convolution.Problem], bool] = lambda problem: False) -> Target:
    def supports(node: Node) -> bool:
        if node.op is LIBRARY_CONVOLUTION:
            problem = convolution.as_problem(node.inputs[0].shape, node.inputs[0].dtype, node.attrs)
            return problem.is_supported and convolution.is_faster_in_cudnn(problem) and cudnn_accepts(problem)
        if node.op is MATMUL:
            return widened(node.dtype) is float32 or (node.dtype is float64 and len(node.inputs) == 2)
        if node.op.name not in TEMPLATES or node.op.kind == "opaque":
            return node.op.name in TEMPLATES
        q, _, v = node.inputs[:3]
        widest = WIDEST_HEAD if uses_tensor_cores(gpu, q.dtype) else WIDEST_HEAD // 2
        return widened(q.dtype) is float32 and max(q.shape[3], v.shape[3]) <= widest

    return Target(supports, _reads_layout, matmul_epilogues=False, runs_side_by_side=True, gpu=gpu)


def is_library_call(spec: Spec) -> bool:
    if not isinstance(spec, Call) or spec.op not in (MATMUL.name, LIBRARY_CONVOLUTION.name):
        return False
    return spec.epilogue is None and not spec.attr("ordered")


def table_sets(step: Step) -> int:
    """The sets of arguments that the step's kernel has room for: one or all, so that few variants are compiled."""
    return 1 if len(step.arguments) == 1 else MAX_ARGUMENTS // len(step.arguments[0])


class CudaSource(NamedTuple):
    text: str
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    has_dependent_launch: bool = False


def generate(spec: Spec, sets: int, gpu: Gpu) -> CudaSource:
    kernel = build_kernel(spec, gpu)
    text = print_kernel(kernel, sets, gpu.has_dependent_launch)
    return CudaSource(
        text,
        f"{kernel.name}_kernel",
        kernel.programs,
        kernel.threads,
        kernel.shared_memory_bytes,
        gpu.has_dependent_launch,
    )
