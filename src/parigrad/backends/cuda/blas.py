"""Matmul through cuBLASLt. The few calls go through ctypes, so that they need only NVIDIA's own wheel."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, TypeVar

from parigrad.backends.cuda import libraries
from parigrad.backends.cuda.call_table import CallTable, CFunction, Given
from parigrad.core.dtypes import DType, bfloat16, float16, float32, float64, widened
from parigrad.core.errors import DeviceError, OutOfMemoryError
from parigrad.core.sizes import if_at_least
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call
from parigrad.library.matmul.vendor import as_matrices

T = TypeVar("T")

_ALIGNMENT = 256  # Of every argument.
WORKSPACE_BYTES = 1 << 25  # What NVIDIA advises for Hopper.
_COUNTER_BYTES = 16  # So small a workspace hands out tiles. Clearing it before each call costs more than that gains.

# From library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_EPILOGUE_BIAS = 4
# Rows, columns, the leading dimension, the count of a batch and its stride.
_LAYOUT_ATTRIBUTES = (2, c_uint64), (3, c_uint64), (4, c_int64), (5, c_int32), (6, c_int64)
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


def _word(pointer: c_void_p) -> int:
    return pointer.value or 0


def _check(name: str, status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise OutOfMemoryError("out of memory on cuda, in cuBLASLt. Use a smaller batch or model.")
    if status:
        raise DeviceError(f"cuda: cublasLt{name} failed with status {status}. Try float32, or the device 'cpu'.")


class Blas:
    def __init__(self, stream: int, workspace: int) -> None:
        self._library = libraries.load("cublasLt")
        libraries.check_version("cuBLASLt", self._library.cublasLtGetCudartVersion() // 1000)
        self.stream, self.workspace = c_void_p(stream), c_void_p(workspace)
        self.handle = self.create("")

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            _check(name, status)

    def function(self, name: str) -> CFunction:
        address = _word(ctypes.cast(getattr(self._library, f"cublasLt{name}"), c_void_p))
        return CFunction(address, functools.partial(_check, name))

    def create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self.call(f"{kind}Create", byref(made), *arguments)
        return made

    def destroy(self, descriptors: Sequence[tuple[str, c_void_p]]) -> None:
        for kind, descriptor in descriptors:
            self.call(f"{kind}Destroy", descriptor)

    def set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def setter(self, kind: str, descriptor: c_void_p, attribute: int, c_type: Any) -> Callable[[int], None]:
        """For an attribute that changes often."""
        name, held = f"{kind}SetAttribute", c_type()
        function = getattr(self._library, f"cublasLt{name}")
        pointer, size = byref(held), c_size_t(ctypes.sizeof(held))

        def set_to(number: int) -> None:
            held.value = number
            if status := function(descriptor, attribute, pointer, size):
                _check(name, status)

        return set_to


class GemmKind(NamedTuple):
    """What a matmul's descriptors keep at every size. cuBLASLt is column-major, so it computes the transposed result:
    its matrices are our right operand, our left one, and the result."""

    dtypes: tuple[DType, ...]
    transposed: tuple[bool, ...]
    has_bias: bool
    is_tf32: bool


def _offsets(call: Call) -> list[int]:
    return [layout.offset * dtype.itemsize for layout, dtype in call.operands]


def describe_gemm(call: Call) -> tuple[GemmKind, tuple[int, ...]]:
    """With the numbers that `Gemm.choose` takes: the attributes of each matrix, then each operand's misalignment."""
    (a, b, *bias), ((shape, dtype),) = call.operands, call.results
    transposed, numbers = [], []
    for layout in (b.layout, a.layout, Layout.contiguous(shape)):
        matrices, count = as_matrices(layout), math.prod(layout.shape[:-2])
        assert matrices is not None
        extents = layout.shape[:-3:-1] if matrices.by_rows else layout.shape[-2:]
        numbers += [*extents, matrices.leading, count, if_at_least(count, 2, matrices.batch_stride, 0)]
        transposed.append(not matrices.by_rows)
    kind = GemmKind((b.dtype, a.dtype, dtype), tuple(transposed[:2]), bool(bias), bool(call.attr("tf32")))
    return kind, (*numbers, *[offset % _ALIGNMENT for offset in _offsets(call)])


def _set_alignment(set_to: Callable[[int], None], offset: int) -> None:
    set_to(math.gcd(_ALIGNMENT, offset))


class Gemm:
    """The descriptors of a matmul, and the algorithm for their present sizes."""

    nbytes = 1 << 14  # With its spec.

    def __init__(self, blas: Blas, kind: GemmKind) -> None:
        self._blas, self._kind, scale = blas, kind, widened(kind.dtypes[1])
        compute = _COMPUTE_64F if scale is float64 else _COMPUTE_TF32 if kind.is_tf32 else _COMPUTE_32F
        self._description = blas.create("MatmulDesc", compute, _DATA_TYPES[scale])
        self._one, self._zero = ((c_double if scale is float64 else c_float)(number) for number in (1, 0))
        self._preference, self._rounds_result = blas.create("MatmulPreference"), kind.dtypes[2] is not scale
        schemes = _REDUCE_IN_COMPUTE_TYPE if self._rounds_result else _REDUCE_ANYHOW
        blas.set("MatmulPreference", self._preference, _REDUCTION_SCHEMES, c_uint32(schemes))
        for attribute, is_transposed in zip((_TRANSPOSE_FIRST, _TRANSPOSE_SECOND), kind.transposed, strict=True):
            blas.set("MatmulDesc", self._description, attribute, c_int32(is_transposed))
        if kind.has_bias:
            blas.set("MatmulDesc", self._description, _EPILOGUE, c_uint32(_EPILOGUE_BIAS))
        single = c_uint64(1), c_uint64(1), c_int64(1)
        self._layouts = layouts = [blas.create("MatrixLayout", _DATA_TYPES[dtype], *single) for dtype in kind.dtypes]
        self._setters = [blas.setter("MatrixLayout", x, *pair) for x in layouts for pair in _LAYOUT_ATTRIBUTES]
        for attribute in (_ALIGNMENT_SECOND, _ALIGNMENT_FIRST):
            set_to = blas.setter("MatmulPreference", self._preference, attribute, c_uint32)
            self._setters.append(functools.partial(_set_alignment, set_to))
        self._point_at_bias = blas.setter("MatmulDesc", self._description, _BIAS_POINTER, c_uint64)
        self._limit_workspace = blas.setter("MatmulPreference", self._preference, _MAX_WORKSPACE, c_uint64)
        self.numbers: Sequence[int] = ()
        self._choice, self._found = _Heuristic(), c_int()
        problem = blas.handle, self._description, *layouts, layouts[2], self._preference
        self._ask = functools.partial(
            blas.call, "MatmulAlgoGetHeuristic", *problem, 1, byref(self._choice), byref(self._found)
        )
        made = [("MatmulDesc", self._description), ("MatmulPreference", self._preference)]
        made += [("MatrixLayout", layout) for layout in layouts]
        self.unload: Callable[[], None] | None = functools.partial(blas.destroy, made)

    def choose(self, numbers: Sequence[int]) -> int:
        """Gives the bytes of workspace that the algorithm needs. cuBLASLt has a bounded cache of its choices."""
        if numbers == self.numbers:
            return self._choice.workspace
        before, self.numbers = self.numbers or itertools.repeat(None), ()  # Stays so if this fails half way.
        for setter, number, old in zip(self._setters, numbers, before, strict=False):
            if number != old:
                setter(number)
        if self._kind.has_bias:
            self._point_at_bias(_ALIGNMENT + numbers[-1])  # The choice looks only at its alignment.
        if not self._finds(WORKSPACE_BYTES):
            right, left = numbers[1::-1], numbers[6:4:-1]
            raise DeviceError(
                f"cuda: cuBLASLt has no {self._kind.dtypes[1]} kernel for matrices that are stored as {left} and "
                f"{right} on this GPU. Use float32."
            )
        # Where K may be split in place, the counters of that are as small, and worth their cost.
        if self._rounds_result and 0 < self._choice.workspace <= _COUNTER_BYTES and not self._finds(0):
            self._finds(WORKSPACE_BYTES)
        self.numbers = numbers
        return self._choice.workspace

    def _finds(self, workspace: int) -> bool:
        """The first that fits: picking by timing would let results vary from run to run, and gained under 3%."""
        self._limit_workspace(workspace)
        self._ask()
        return self._found.value > 0

    def _arguments(self, a: T, b: T, result: T, workspace_bytes: T) -> list[T | int]:
        blas, (first, second, third) = self._blas, [_word(layout) for layout in self._layouts]
        one, zero, choice = map(ctypes.addressof, (self._one, self._zero, self._choice))
        matrices: list[T | int] = [b, first, a, second, zero, result, third, result, third]
        return [
            *(_word(blas.handle), _word(self._description), one, *matrices),
            *(choice, _word(blas.workspace), workspace_bytes, _word(blas.stream)),
        ]

    def add_to(self, table: CallTable, call: Call, addresses: Sequence[Given], workspace_bytes: Given) -> None:
        a, b, *bias = [Given(x.number, x.offset + offset) for x, offset in zip(addresses, _offsets(call), strict=False)]
        if bias:
            attribute = _word(self._description), _BIAS_POINTER, table.block(bias), 8
            table.call(self._blas.function("MatmulDescSetAttribute"), *attribute)
        table.call(self._blas.function("Matmul"), *self._arguments(a, b, addresses[-1], workspace_bytes))


class Matmul(Gemm):
    """At fixed sizes, and launched from Python."""

    def __init__(self, blas: Blas, call: Call) -> None:
        kind, numbers = describe_gemm(call)
        super().__init__(blas, kind)
        workspace_bytes = self.choose(numbers)
        self.uses_workspace, self._offsets = workspace_bytes > 0, _offsets(call)
        self._pointers = a, b, result = c_void_p(), c_void_p(), c_void_p()
        arguments = self._arguments(a, b, result, c_void_p(workspace_bytes))
        self._launch = functools.partial(
            blas.call, "Matmul", *[c_void_p(x) if isinstance(x, int) else x for x in arguments]
        )

    def launch(self, addresses: Sequence[int]) -> None:
        (a, b, result), offsets = self._pointers, self._offsets
        if self._kind.has_bias:
            self._point_at_bias(addresses[2] + offsets[2])
        a.value, b.value, result.value = addresses[0] + offsets[0], addresses[1] + offsets[1], addresses[-1]
        self._launch()
