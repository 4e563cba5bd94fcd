"""Matmul through cuBLASLt. The few calls go through ctypes, so that they need only NVIDIA's own wheel."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from parigrad.backends.cuda import libraries
from parigrad.core.dtypes import DType, bfloat16, float16, float32, float64, widened
from parigrad.core.errors import DeviceError, OutOfMemoryError
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call
from parigrad.library.matmul.vendor import as_matrices

WORKSPACE_BYTES = 1 << 25  # What NVIDIA advises for Hopper.
_COUNTER_BYTES = 16  # So small a workspace hands out tiles. Clearing it before each call costs more than that gains.

# From library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_EPILOGUE_BIAS = 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_FIRST, _ALIGNMENT_SECOND = 1, 3, 5, 6
_REDUCE_ANYHOW, _REDUCE_IN_COMPUTE_TYPE = 7, 2  # The other ways to split K round partial sums to the result's dtype.
_ALLOCATION_FAILED = 3


class _Heuristic(ctypes.Structure):
    _fields_ = [
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    ]


class Blas:
    def __init__(self, stream: int, workspace: int) -> None:
        self._library = libraries.load("cublasLt")
        libraries.check_version("cuBLASLt", self._library.cublasLtGetCudartVersion() // 1000)
        self.stream, self.workspace = c_void_p(stream), c_void_p(workspace)
        self.handle = self.create("")

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, f"cublasLt{name}")(*arguments)
        if status == _ALLOCATION_FAILED:
            raise OutOfMemoryError("out of memory on cuda, in cuBLASLt. Use a smaller batch or model.")
        if status:
            raise DeviceError(f"cuda: cublasLt{name} failed with status {status}. Try float32, or the device 'cpu'.")

    def create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self.call(f"{kind}Create", byref(made), *arguments)
        return made

    def destroy(self, descriptors: Sequence[tuple[str, c_void_p]]) -> None:
        for kind, descriptor in descriptors:
            self.call(f"{kind}Destroy", descriptor)

    def set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


class Matmul:
    """cuBLASLt is column-major, so it computes the transposed result: its first operand is our right one."""

    nbytes = 1 << 14  # With its spec.

    def __init__(self, blas: Blas, call: Call) -> None:
        self._blas = blas
        a, b, *bias = call.operands
        ((shape, dtype),), scale = call.results, widened(a.dtype)
        compute = _COMPUTE_64F if scale is float64 else _COMPUTE_TF32 if call.attr("tf32") else _COMPUTE_32F
        self._description = blas.create("MatmulDesc", compute, _DATA_TYPES[scale])
        self._one, self._zero = ((c_double if scale is float64 else c_float)(number) for number in (1, 0))
        self._offsets = [operand.layout.offset * operand.dtype.itemsize for operand in call.operands]
        preference = blas.create("MatmulPreference")
        schemes = _REDUCE_ANYHOW if dtype is scale else _REDUCE_IN_COMPUTE_TYPE
        blas.set("MatmulPreference", preference, _REDUCTION_SCHEMES, c_uint32(schemes))
        self._layouts = []
        for operand, transpose, alignment in (
            (b, _TRANSPOSE_FIRST, _ALIGNMENT_FIRST),
            (a, _TRANSPOSE_SECOND, _ALIGNMENT_SECOND),
        ):
            descriptor, by_rows = self._describe(operand.layout, operand.dtype)
            self._layouts.append(descriptor)
            blas.set("MatmulDesc", self._description, transpose, c_int32(not by_rows))
            aligned_to = math.gcd(256, operand.layout.offset * operand.dtype.itemsize)
            blas.set("MatmulPreference", preference, alignment, c_uint32(aligned_to))
        self._layouts += [self._describe(Layout.contiguous(shape), dtype)[0]] * 2
        if bias:
            blas.set("MatmulDesc", self._description, _EPILOGUE, c_uint32(_EPILOGUE_BIAS))
            self._point_at_bias(256)  # The choice of kernel looks only at its alignment.
        choice = self._choose(preference, WORKSPACE_BYTES)
        # Where K may be split in place, the counters of that are as small, and worth their cost.
        if choice is not None and 0 < choice.workspace <= _COUNTER_BYTES and schemes == _REDUCE_IN_COMPUTE_TYPE:
            choice = self._choose(preference, 0) or choice
        blas.call("MatmulPreferenceDestroy", preference)
        if choice is None:
            raise DeviceError(
                f"cuda: cuBLASLt has no {a.dtype} kernel for {a.shape} by {b.shape} on this GPU. Use float32."
            )
        self._choice, self.uses_workspace = choice, choice.workspace > 0
        made = [("MatmulDesc", self._description), *(("MatrixLayout", layout) for layout in self._layouts[:3])]
        self.unload: Callable[[], None] | None = functools.partial(blas.destroy, made)

    def _choose(self, preference: c_void_p, workspace: int) -> _Heuristic | None:
        """The first that fits: picking by timing would let results vary from run to run, and gained under 3%."""
        blas, choice, found = self._blas, _Heuristic(), c_int()
        blas.set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(workspace))
        problem = (blas.handle, self._description, *self._layouts, preference)
        blas.call("MatmulAlgoGetHeuristic", *problem, 1, byref(choice), byref(found))
        return choice if found.value else None

    def _describe(self, layout: Layout, dtype: DType) -> tuple[c_void_p, bool]:
        matrices = as_matrices(layout)
        assert matrices is not None
        rows, columns = layout.shape[:-3:-1] if matrices.by_rows else layout.shape[-2:]
        descriptor = self._blas.create(
            "MatrixLayout", _DATA_TYPES[dtype], c_uint64(rows), c_uint64(columns), c_int64(matrices.leading)
        )
        if (count := math.prod(layout.shape[:-2])) > 1:
            self._blas.set("MatrixLayout", descriptor, _BATCH_COUNT, c_int32(count))
            self._blas.set("MatrixLayout", descriptor, _BATCH_STRIDE, c_int64(matrices.batch_stride))
        return descriptor, matrices.by_rows

    def _point_at_bias(self, address: int) -> None:
        self._blas.set("MatmulDesc", self._description, _BIAS_POINTER, c_void_p(address + self._offsets[2]))

    def launch(self, addresses: Sequence[int]) -> None:
        (a, b, *bias, out), blas = addresses, self._blas
        if bias:
            self._point_at_bias(bias[0])
        first, second, result, _ = self._layouts
        blas.call(
            "Matmul",
            *(blas.handle, self._description, byref(self._one)),
            *(c_void_p(b + self._offsets[1]), first, c_void_p(a + self._offsets[0]), second, byref(self._zero)),
            *(c_void_p(out), result) * 2,
            *(byref(self._choice), blas.workspace, c_size_t(self._choice.workspace), blas.stream),
        )
