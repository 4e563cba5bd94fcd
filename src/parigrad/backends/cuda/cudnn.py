"""Convolution through cuDNN's graph API, which says how each of its engines rounds. The calls go through ctypes."""

import ctypes
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from parigrad.backends.allocator import Buffer
from parigrad.backends.cuda import libraries
from parigrad.core.cache import LruCache
from parigrad.core.dtypes import bfloat16, float16, float32
from parigrad.core.errors import DeviceError, Error, OutOfMemoryError
from parigrad.library.convolution.vendor import Problem

_SPARE_WORKSPACE = 1 << 28  # Beyond two copies of the arrays. Free memory has no say, so that results repeat.
_ALIGNMENT = 16
_PLAN_BYTES, _MAX_PLAN_BYTES = 1 << 18, 1 << 26  # Roughly what one holds, and the most to keep for reuse.

# From cudnn_graph.h: the kinds of descriptor, the types of attribute, and their values.
_CONVOLUTION, _ENGINE, _CONFIGURATION, _HEURISTIC, _PLAN = 1, 2, 3, 4, 5
_FORWARD, _BACKWARD_FILTER, _BACKWARD_DATA, _GRAPH, _POINTERS, _TENSOR = 10, 11, 12, 15, 16, 17
_HANDLE, _DATA_TYPE, _INT64, _FLOAT, _POINTER, _MODE, _HEURISTIC_MODE, _NOTE, _DESCRIPTOR = 0, 1, 3, 4, 6, 7, 8, 11, 15
_C_TYPES: dict[int, Any] = {_INT64: c_int64, _FLOAT: c_float} | dict.fromkeys(
    (_HANDLE, _POINTER, _DESCRIPTOR), c_void_p
)
_DATA_TYPES = {float32: 0, float16: 2, bfloat16: 9}
_CROSS_CORRELATION, _MODE_A, _MODE_FALLBACK = 1, 3, 2
_TENSOR_CORE, _STRICT_NAN, _MAX_NOTES = 0, 9, 16
_ALLOCATION_FAILED = (4003, 4004)
# Each attribute's number and type.
_ATTRIBUTES = {
    _TENSOR: {
        "alignment": (900, _INT64),
        "dtype": (901, _DATA_TYPE),
        "shape": (902, _INT64),
        "strides": (903, _INT64),
        "id": (906, _INT64),
    },
    _CONVOLUTION: {
        "rank": (106, _INT64),
        "accumulator": (100, _DATA_TYPE),
        "mode": (101, _MODE),
        "dilations": (102, _INT64),
        "strides": (103, _INT64),
        "after": (104, _INT64),
        "before": (105, _INT64),
    },
    **{
        kind: {"alpha": (first, _FLOAT), "beta": (first + 1, _FLOAT)}
        | {name: (n, _DESCRIPTOR) for n, name in enumerate(("convolution", "weights", "images", "results"), first + 2)}
        for kind, first in ((_FORWARD, 700), (_BACKWARD_DATA, 706), (_BACKWARD_FILTER, 712))
    },
    _GRAPH: {"handle": (800, _HANDLE), "operations": (801, _DESCRIPTOR)},
    _HEURISTIC: {"mode": (200, _HEURISTIC_MODE), "graph": (201, _DESCRIPTOR), "choices": (202, _DESCRIPTOR)},
    _CONFIGURATION: {"engine": (300, _DESCRIPTOR)},
    _ENGINE: {"notes": (1303, _NOTE)},
    _PLAN: {"handle": (400, _HANDLE), "configuration": (401, _DESCRIPTOR), "workspace": (402, _INT64)},
    _POINTERS: {"ids": (1000, _INT64), "addresses": (1001, _POINTER), "workspace": (1003, _POINTER)},
}
_IDS = {"images": 1, "weights": 2, "results": 3}
_OPERATIONS = {"images": _BACKWARD_DATA, "weights": _BACKWARD_FILTER, "results": _FORWARD}


def is_faithful(notes: Collection[int], is_low_precision: bool) -> bool:
    """Whether an engine adds the products themselves, in float32 and in one order.

    The other notes are for atomics, narrower inputs or sums, FFT and Winograd. Tensor cores cut float32 to TF32.
    """
    return set(notes) <= ({_STRICT_NAN, _TENSOR_CORE} if is_low_precision else {_STRICT_NAN})


def _call(library: Any, name: str, *arguments: Any) -> None:
    status = getattr(library, f"cudnn{name}")(*arguments)
    if status in _ALLOCATION_FAILED:
        raise OutOfMemoryError("out of memory on cuda, in cuDNN. Use a smaller batch or model.")
    if status:
        library.cudnnGetLastErrorString(reason := ctypes.create_string_buffer(512), c_size_t(len(reason)))
        raise DeviceError(
            f"cuda: cudnn{name} failed with status {status} ({reason.value.decode(errors='replace').strip()}). "
            "Convolve under pg.exact(), which does without cuDNN, or use the device 'cpu'."
        )


class _Descriptor:
    """With attributes it is finalized, and keeps the descriptors among them alive. Without, cuDNN fills it in."""

    def __init__(self, library: Any, kind: int, **attributes: Any) -> None:
        self._library, self._kind, self._attributes = library, kind, attributes
        self._as_parameter_ = c_void_p()
        _call(library, "BackendCreateDescriptor", kind, byref(self._as_parameter_))
        for name, value in attributes.items():
            number, value_type, array = self._packed(name, value if isinstance(value, list | tuple) else [value])
            _call(library, "BackendSetAttribute", self, number, value_type, c_int64(len(array)), array)
        if attributes:
            _call(library, "BackendFinalize", self)

    def __del__(self) -> None:
        if self._as_parameter_:
            self._library.cudnnBackendDestroyDescriptor(self._as_parameter_)

    def _packed(self, name: str, values: Sequence[Any]) -> tuple[int, int, Any]:
        number, value_type = _ATTRIBUTES[self._kind][name]
        plain = [getattr(value, "_as_parameter_", value) for value in values]
        return number, value_type, (_C_TYPES.get(value_type, c_int) * len(plain))(*plain)

    def _get(self, name: str, room: Sequence[Any]) -> tuple[int, Any]:
        (number, value_type, array), count = self._packed(name, room), c_int64()
        arguments = (number, value_type, c_int64(len(room)), byref(count), array if room else None)
        _call(self._library, "BackendGetAttribute", self, *arguments)
        return count.value, array

    def numbers(self, name: str, most: int) -> list[int]:
        count, array = self._get(name, [0] * most)
        return array[:count]

    def descriptors(self, name: str, kind: int, most: int | None = None) -> list["_Descriptor"]:
        room = [_Descriptor(self._library, kind) for _ in range(most or self._get(name, [])[0])]
        return room[: self._get(name, room)[0]] if room else []


def _operation(library: Any, problem: Problem) -> _Descriptor:
    def tensor(name: str, number: int) -> _Descriptor:
        dtype, shape, strides = _DATA_TYPES[problem.dtype], getattr(problem, name), problem.strides(name)
        return _Descriptor(library, _TENSOR, dtype=dtype, shape=shape, strides=strides, id=number, alignment=_ALIGNMENT)

    padding = [slide.before for slide in problem.slides]
    convolution = _Descriptor(
        library,
        _CONVOLUTION,
        accumulator=_DATA_TYPES[float32],
        mode=_CROSS_CORRELATION,
        rank=len(padding),
        before=padding,
        after=padding,
        dilations=[slide.dilation for slide in problem.slides],
        strides=[slide.stride for slide in problem.slides],
    )
    tensors = {name: tensor(name, number) for name, number in _IDS.items()}
    return _Descriptor(library, _OPERATIONS[problem.makes], **tensors, convolution=convolution, alpha=1, beta=0)


class Choice(NamedTuple):
    plan: _Descriptor
    workspace_bytes: int
    ids: tuple[int, ...]  # Of the call's arguments.
    made_from: _Descriptor  # Kept alive for the plan's sake.


def _load() -> Any:
    library = libraries.load("cudnn", extra="cudnn")
    libraries.check_version("cuDNN", major := library.cudnnGetCudartVersion() // 1000, "cudnn")
    for name in ("cublasLt", "nvrtc"):  # cuDNN opens them by name, so they must be loaded already.
        libraries.load(name, major)
    return library


class Cudnn:
    """It loads with the first problem. Whatever fails before a plan is ready leaves that problem to our kernels."""

    def __init__(self, stream: int) -> None:
        self._stream, self._handle = c_void_p(stream), c_void_p()
        self._library: Any = None
        self._why_absent = ""
        self._lock = (
            threading.Lock()
        )  # A handle serves one thread at a time, and the submission thread launches from its own.
        self.choices: LruCache[Problem, Choice | str] = LruCache(_MAX_PLAN_BYTES)

    def choose(self, problem: Problem) -> Choice | str:
        """A plan, or why there is none."""
        with self._lock:
            if (choice := self.choices.get(problem)) is None:
                try:
                    self._start()
                    choice = self._first_faithful(problem)
                except Error as error:
                    choice = str(error)
                self.choices.put(problem, choice, _PLAN_BYTES)
            return choice

    def _start(self) -> None:
        if self._library is None and not self._why_absent:
            try:
                library = _load()
                _call(library, "Create", byref(self._handle))
                _call(library, "SetStream", self._handle, self._stream)
                self._library = library
            except Error as error:
                self._why_absent = str(error)
        if self._why_absent:
            raise DeviceError(self._why_absent)

    def _candidates(self, problem: Problem) -> Iterator[tuple[_Descriptor, _Descriptor]]:
        """In the heuristic's order: picking by timing would let results vary from run to run."""
        library = self._library
        graph = _Descriptor(library, _GRAPH, operations=_operation(library, problem), handle=self._handle)
        # For float32 the best few dozen can all be TF32.
        for mode in (_MODE_A,) if problem.is_low_precision else (_MODE_A, _MODE_FALLBACK):
            heuristic = _Descriptor(library, _HEURISTIC, graph=graph, mode=mode)
            yield from ((heuristic, choice) for choice in heuristic.descriptors("choices", _CONFIGURATION))

    def _first_faithful(self, problem: Problem) -> Choice:
        most = _SPARE_WORKSPACE + 2 * sum(problem.sizes) * problem.dtype.itemsize
        ids = tuple(_IDS[name] for name in (*problem.operands, problem.makes))
        seen: set[tuple[int, ...]] = set()
        for heuristic, configuration in self._candidates(problem):
            (engine,) = configuration.descriptors("engine", _ENGINE, 1)
            seen.add(notes := tuple(engine.numbers("notes", _MAX_NOTES)))
            if not is_faithful(notes, problem.is_low_precision):
                continue
            try:
                plan = _Descriptor(self._library, _PLAN, handle=self._handle, configuration=configuration)
            except DeviceError:  # The heuristic also lists engines that turn out not to fit.
                continue
            if (workspace := plan.numbers("workspace", 1)[0]) <= most:
                return Choice(plan, workspace, ids, heuristic)
        raise DeviceError(f"cuda: none of cuDNN's engines suits. Their numerical notes are {sorted(seen)}.")

    def run(self, choice: Choice, addresses: Sequence[int], workspace: int) -> None:
        with self._lock:
            pointers = _Descriptor(
                self._library, _POINTERS, addresses=list(addresses), ids=choice.ids, workspace=workspace
            )
            # Again, so that cuDNN's own side streams suit a stream that is being captured, or no longer is.
            _call(self._library, "SetStream", self._handle, self._stream)
            _call(self._library, "BackendExecute", self._handle, choice.plan, pointers)


class Convolution:
    uses_workspace = True  # Calls take turns even without one, since they share the handle's side streams.
    nbytes = _PLAN_BYTES

    def __init__(self, cudnn: Cudnn, choice: Choice, workspace: Buffer) -> None:
        self._cudnn, self._choice, self._workspace = cudnn, choice, workspace
        self.unload: Callable[[], None] | None = [choice].clear  # Until then the plan, and any code of its own, lives.

    def launch(self, addresses: Sequence[int]) -> None:
        self._cudnn.run(self._choice, addresses, self._workspace.address)
