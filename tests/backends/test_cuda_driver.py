"""The cuda back end's dealings with drivers, bindings and libraries of each version, on stand-ins for them."""

import ctypes
import dataclasses
import itertools
import re
import sys
import tomllib
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
from devices import require
from packaging.requirements import Requirement
from run_time_sizes import Sized

import parigrad as pg
from parigrad import backends
from parigrad.backends import cuda, self_test, webgpu
from parigrad.backends.allocator import Buffer
from parigrad.backends.cuda import libraries, system
from parigrad.core.devices import CPU, as_device
from parigrad.library.target import CUBLAS, CUDNN
from parigrad.runtime import plan_cache, queues
from parigrad.tracing.to_graph import trace_to_graph

driver = pytest.importorskip("cuda.bindings.driver")


@pytest.fixture
def installed(monkeypatch):
    """Gives the call that sets the driver's version of CUDA, that of the bindings, and the GPUs' capabilities."""

    def install(version, bindings, *capabilities):
        def giving(answer):
            return lambda result, *arguments: setattr(result._obj, "value", answer(*arguments))

        library = types.SimpleNamespace(
            cuInit=lambda flags: 0,
            cuDriverGetVersion=giving(lambda: version),
            cuDeviceGetCount=giving(lambda: len(capabilities)),
            cuDeviceGet=giving(lambda ordinal: ordinal),
            cuDeviceGetAttribute=giving(lambda attribute, gpu: capabilities[gpu][attribute - 75]),
            cuDeviceGetUuid=lambda result, gpu: setattr(result, "value", b"GPU %d" % gpu),
        )
        monkeypatch.setattr(system, "driver", lambda: library)
        monkeypatch.setattr(cuda, "_bindings_version", lambda: bindings)

    monkeypatch.delenv("PARIGRAD_DEVICE", raising=False)
    monkeypatch.setattr(cuda, "_probe", cuda._probe.__wrapped__)
    monkeypatch.setattr(webgpu, "may_have_gpu", lambda: False)
    monkeypatch.setattr(self_test, "why_failed", lambda device, identity: None)
    for name, value in {"_best": None, "_loaded": {CPU: backends.backend_for(CPU)}, "failures": {}}.items():
        monkeypatch.setattr(backends, name, value)
    return install


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ((13000, "13.0.3", (6, 1)), "compute capability 6.1, and 7.5 is needed"),
        ((12080, "12.9.4", (7, 0)), "compute capability 7.0"),
        ((11080, "12.9.4", (8, 0)), "older than CUDA 12"),
        ((12080, "13.0.3", (8, 0)), "pip install 'parigrad[cuda12]'"),
    ],
    ids=str,
)
def test_a_gpu_that_cannot_be_used_gives_way_with_one_line(installed, machine, reason, caplog):
    installed(*machine)
    assert pg.ones(3).device == pg.zeros(3).device == "cpu" and not pg.is_available("cuda")
    (line,) = caplog.messages
    assert reason in line
    with pytest.raises(pg.DeviceError, match=re.escape(reason)):
        pg.ones(3, device="cuda")


@pytest.mark.parametrize("versions", [(12020, "12.9.4"), (13000, "12.9.4"), (13010, "13.0.3")], ids=str)
def test_either_version_of_cuda_gives_the_default_device(installed, versions, caplog):
    installed(*versions, (7, 5))
    assert backends.current_device() == "cuda" and not caplog.messages


def test_an_old_gpu_gives_way_to_a_newer_one_beside_it(installed, caplog):
    installed(13000, "13.0.3", (5, 2), (8, 6))
    assert backends.current_device() == "cuda:1" and "compute capability 5.2" in caplog.text
    with pytest.raises(pg.DeviceError, match="compute capability 5.2"):
        pg.ones(3, device="cuda:0").tolist()


def test_the_newest_library_that_the_driver_supports_is_taken(installed, tmp_path, monkeypatch):
    files = {12: tmp_path / "nvidia/cublas/lib/libcublasLt.so.12", 13: tmp_path / "nvidia/cu13/lib/libcublasLt.so.13"}
    monkeypatch.setitem(sys.modules, "nvidia", package := types.ModuleType("nvidia"))
    package.__spec__ = types.SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
    installed(13000, "12.9.4", (8, 0))
    for path in files.values():
        path.parent.mkdir(parents=True)
        path.touch()
        assert libraries.in_wheel("cublasLt") == path
    assert libraries.in_wheel("cublasLt", 12) == files[12]
    installed(12080, "12.9.4", (8, 0))
    assert libraries.in_wheel("cublasLt") == files[12]
    with pytest.raises(pg.DeviceError, match=r"cuDNN is for CUDA 13.*parigrad\[cudnn12\]"):
        libraries.check_version("cuDNN", 13, "cudnn")


PYTORCH_12 = {
    "cuda-bindings": "12.9.4",
    "nvidia-cublas-cu12": "12.8.4.1",
    "nvidia-cuda-nvrtc-cu12": "12.8.93",
    "nvidia-cudnn-cu12": "9.10.2.21",
    "nvidia-nccl-cu12": "2.27.5",
}
PYTORCH_13 = {
    "cuda-bindings": "13.0.3",
    "nvidia-cublas": "13.0.0.19",
    "nvidia-cuda-nvrtc": "13.0.48",
    "nvidia-cudnn-cu13": "9.13.0.50",
    "nvidia-nccl-cu13": "2.27.7",
}


@pytest.mark.parametrize(
    ("pins", "names"), [(PYTORCH_12, "cuda dev cuda12 cudnn12 nccl12"), (PYTORCH_13, "cuda dev cudnn nccl")]
)
def test_the_extras_allow_what_pytorch_pins(pins, names):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = [Requirement(line) for name in names.split() for line in project["optional-dependencies"][name]]
    assert pins.keys() <= {need.name for need in needs}
    assert all(pins[need.name] in need.specifier for need in needs if need.name in pins)


class StandIn:
    """A driver that runs nothing. It keeps the stack of contexts, and knows which code is loaded or queued."""

    NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush", "cuCtxPop")

    def __init__(self, monkeypatch):
        self.contexts, self.modules, self.queued, self.graphs = ["PyTorch's"], set(), set(), 0
        self._numbers, self._pinned = itertools.count(1), []
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(
            lambda *arguments: int(driver.cuLaunchKernelEx(*arguments)[0])
        )
        for name in dir(driver):
            if re.match("cu[A-Z]", name):
                monkeypatch.setattr(driver, name, self._function(name))

    def _function(self, name):
        def call(*arguments):
            assert name.startswith(self.NEED_NO_CONTEXT) or self.contexts[-1] == "ours", name
            results = getattr(self, name)(*arguments) if hasattr(self, name) else [next(self._numbers) << 8]
            return driver.CUresult.CUDA_SUCCESS, *(results or ())

        return call

    def cuDevicePrimaryCtxRetain(self, gpu):
        return ["ours"]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return [self.contexts.pop()]

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context

    def cuDriverGetVersion(self):
        return [driver.CUDA_VERSION]

    def cuDeviceGetName(self, length, gpu):
        return [b"A GPU"]

    def cuDeviceTotalMem(self, gpu):
        return [1 << 33]

    def cuDeviceGetAttribute(self, attribute, gpu):
        return [{"MAJOR": 8, "MINOR": 6, "COUNT": 80, "OPTIN": 99 << 10}[attribute.name.rpartition("_")[2]]]

    def cuMemAllocHost(self, nbytes):
        self._pinned.append(np.zeros(nbytes, np.uint8))
        return [self._pinned[-1].ctypes.data]

    def cuModuleLoadData(self, code):
        self.modules.add(module := next(self._numbers))
        return [module]

    def cuModuleGetFunction(self, module, name):
        return [module]

    def cuGetProcAddress(self, name, version, flags):
        assert name == b"cuLaunchKernelEx"
        return [ctypes.cast(self._launch, ctypes.c_void_p).value]

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert function in self.modules
        self.queued.add(function)

    def cuStreamSynchronize(self, stream):
        self.queued.clear()

    def cuModuleUnload(self, module):
        assert module not in self.queued
        self.modules.remove(module)

    def cuStreamGetCaptureInfo(self, stream):
        return [None, 0, None, ["node"], *[None] * (driver.CUDA_VERSION >= 13000), 1]

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, *rest):
        assert rest[:-1] == ((None, len(nodes)) if driver.CUDA_VERSION >= 13000 else (len(nodes),))

    def cuGraphLaunch(self, graph, stream):
        self.graphs += 1

    def cuEventElapsedTime(self, first, second):
        return [1.0]


@pytest.fixture(params=[12090, 13000])
def stand_in(request, monkeypatch):
    """The default device is on it."""
    from parigrad.backends.cuda.backend import CudaBackend

    monkeypatch.setattr(driver, "CUDA_VERSION", request.param)
    made, device = StandIn(monkeypatch), as_device(f"cuda:{next(_ORDINALS)}")
    monkeypatch.setitem(backends._loaded, device, CudaBackend(device))
    monkeypatch.setattr(queues, "_queues", dict(queues._queues))
    # Some graphs outlive the stand-in, and a real driver must not be told to destroy those.
    monkeypatch.setattr("parigrad.backends.cuda.graphs._GraphExec", lambda handle: types.SimpleNamespace(handle=handle))
    with pg.default_device(device):
        yield made
        pg.synchronize(device)


_ORDINALS = itertools.count(100)


def two_kernels(x):
    return (x - x.sum(0)).sum(1)


def test_graphs_replay_and_the_callers_context_stays_current(stand_in):
    x, compiled = pg.asarray(np.ones((50, 70), np.float32)), pg.compile(two_kernels)
    for use in (two_kernels, compiled, compiled, compiled):
        y = use(x)
        assert stand_in.contexts == ["PyTorch's"]
        y.numpy()
        assert stand_in.contexts == ["PyTorch's"]
    with pg.profile():
        pg.eval(two_kernels(x))
    with pytest.raises(MemoryError):
        pg.eval(pg.ones(1 << 34))
    assert stand_in.graphs and stand_in.contexts == ["PyTorch's"]


def test_a_hot_graph_is_captured_again_only_when_an_address_in_it_changes(stand_in, monkeypatch):
    captures = []
    monkeypatch.setattr(driver, "cuStreamBeginCapture", lambda *_: captures.append(1) or (driver.CUresult(0),))
    x, *weights = (pg.asarray(np.ones((50, 70), np.float32)) for _ in range(5))
    compiled = pg.compile(lambda x: two_kernels(x * weights[0] + weights[1] * weights[2] + weights[3]))
    backends.backend_for(CPU)
    for _ in range(30):
        compiled(x)
    assert compiled._fast.by_arguments and (len(captures), stand_in.graphs) == (1, 30)
    compiled(pg.asarray(np.ones((50, 70), np.float32)))
    compiled(x)  # From now on the argument is copied into a buffer of the graph's own.
    assert len(captures) == 2
    backends.backend_for(x.device).arena(1 << 24)
    compiled(x)
    assert len(captures) == 3
    weights[0][...] = pg.asarray(np.zeros((50, 70), np.float32))
    compiled(x)
    assert (len(captures), stand_in.graphs) == (4, 34) and stand_in.contexts == ["PyTorch's"]


def test_a_module_is_unloaded_only_after_the_work_that_runs_it(stand_in, monkeypatch):
    backends.backend_for(backends.current_device())._launchers.latest.max_bytes = 0
    monkeypatch.setattr(plan_cache, "_caches", {})
    for length in range(1, 7):
        plan_cache._caches.clear()
        pg.async_eval(pg.arange(length) * 3)
    assert pg.stats().kernels_compiled == 6 and len(stand_in.modules) == 1


def test_a_convolution_that_cudnn_refuses_launches_our_kernels_on_its_arguments(stand_in, monkeypatch):
    from parigrad.backends.cuda.segments import GeneratedKernel

    backend, launched = backends.backend_for(backends.current_device()), []
    backend.target = dataclasses.replace(backend.target, libraries=(CUBLAS, CUDNN))
    monkeypatch.setattr(backend._cudnn, "choose", lambda problem: "no engine suits")
    monkeypatch.setattr("parigrad.library.convolution.vendor.is_faster_in_cudnn", lambda problem: True)
    monkeypatch.setattr(GeneratedKernel, "launch", lambda self, addresses: launched.append(set(addresses)))
    x, weight = (pg.asarray(np.ones(shape, np.float32)) for shape in ((2, 8, 10, 9), (16, 8, 3, 3)))
    pg.eval(y := pg.nn.functional.conv2d(x, weight, padding=1))
    image, taps, result = (array._node.buffer.address for array in (x, weight, y))
    arena = backend._cudnn_workspace
    assert image in launched[0] and result in launched[-1]
    assert all(0 <= at - arena.address < arena.capacity for at in set().union(*launched) - {image, taps, result})
    assert stand_in.contexts == ["PyTorch's"]


class BlasStandIn:
    """A cuBLASLt that multiplies nothing. It notes each product, with all that its descriptors then held."""

    def __init__(self, log):
        self.log, self.objects, self.choices, self.status = log, {}, 0, 0
        self._numbers = itertools.count(1 << 40)
        self.cublasLtGetCudartVersion = lambda: 12000
        self._define("Create", 1, self._create)
        for kind, count in {"MatmulDesc": 3, "MatmulPreference": 1, "MatrixLayout": 2}.items():
            self._define(f"{kind}Create", count, self._create)
            self._define(f"{kind}SetAttribute", 4, self._set)
            self._define(f"{kind}Destroy", 1, self.objects.__delitem__)
        self._define("MatmulAlgoGetHeuristic", 10, self._choose)
        self._define("Matmul", 16, self._multiply)

    def _define(self, name, count, function):
        wrapped = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)(lambda *x: function(*x) or 0)
        setattr(self, f"cublasLt{name}", ctypes.cast(wrapped, ctypes.CFUNCTYPE(ctypes.c_int)))  # With no prototype.

    def _create(self, result, *types):
        ctypes.c_uint64.from_address(result).value = number = next(self._numbers)
        self.objects[number] = {"types": [(x or 0) & 0xFFFFFFFF for x in types]}

    def _set(self, descriptor, attribute, value, nbytes):
        self.objects[descriptor][attribute & 0xFFFFFFFF] = int.from_bytes(ctypes.string_at(value, nbytes), "little")

    def _choose(self, handle, *arguments):
        *descriptors, _, result, found = arguments
        digest = zlib.crc32(repr([sorted(map(repr, self.objects[x].items())) for x in descriptors]).encode())
        (ctypes.c_uint64 * 9).from_address(result)[::8] = digest, digest % 3 * 16  # The algorithm, and its workspace.
        ctypes.c_int.from_address(found).value, self.choices = 1, self.choices + 1

    def _multiply(self, handle, description, one, a, first, b, second, zero, c, third, d, fourth, algorithm, *rest):
        held = [dict(self.objects[x]) for x in (description, first, second, third, fourth)]
        self.log.append((held, a, b, c, d, *[ctypes.string_at(x, 4) for x in (one, zero, algorithm)], *rest))
        return self.status


@pytest.fixture
def launches(stand_in, monkeypatch):
    """All that reaches the driver and cuBLASLt, from Python or from generated code."""
    from parigrad.backends.cuda.segments import GeneratedKernel

    log, kernels, backend = [], {}, backends.backend_for(backends.current_device())
    backend._context.gpu = backend._context.gpu._replace(has_dependent_launch=True)
    make, load, stand_in.blas = GeneratedKernel.__init__, libraries.load, BlasStandIn(log)

    def noting(self, *arguments):
        make(self, *arguments)
        kernels[self._function] = len(self.code.sizes), self._width

    def launch(config, function, parameters, extra):
        config = driver.CUlaunchConfig(_ptr=config) if type(config) is int else config
        sizes, width = kernels[function]
        extents = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        words = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))[0][: sizes + width * extents[1]]
        first = (ctypes.c_void_p * 6).from_address(config.getPtr())[5]  # The bindings show only a list that they made.
        early = driver.CUlaunchAttribute(_ptr=first)
        attributes = config.numAttrs, early.id, early.value.programmaticStreamSerializationAllowed
        log.append((extents, config.sharedMemBytes, int(config.hStream), attributes, words))

    monkeypatch.setattr(GeneratedKernel, "__init__", noting)
    monkeypatch.setattr(libraries, "load", lambda name, *x: stand_in.blas if name == "cublasLt" else load(name, *x))
    monkeypatch.setattr(stand_in, "cuLaunchKernelEx", launch)
    return log


def with_products(x, w, bias, heads):
    y = pg.nn.functional.linear(x, w[1:], bias)
    return (y.T @ y) * x.shape[0], pg.tanh(y @ y.T), heads @ heads.mT, w + 1


def sized_products(dtype=pg.float32):
    def shapes(rows, count):
        return [(shape, dtype) for shape in [(rows, 9), (10, 9), (9,), (count, rows, 16)]]

    return Sized(with_products, shapes, backends.current_device())


def slots_of(executable):
    plan = executable.plan
    return [Buffer(None, (1 + n) << 32, 1 << 32, None) for n in range(len(plan.inputs) + len(plan.outputs) + 1)]


@pytest.mark.parametrize("dtype", [pg.float32, pg.bfloat16])
def test_a_table_of_launches_makes_the_calls_that_python_would_at_each_size(launches, dtype):
    harness = sized_products(dtype)
    bound = [harness.executable(values) for values in [(41, 3), (42, 3), (43, 5), (41, 4), (200, 2)]]
    for executable in [*bound, bound[0]]:  # All are bound before any runs, as when a thread issues them.
        plan, buffers, (segment,) = executable.plan, slots_of(executable), executable.commands.segments
        from_python = harness.backend.load(plan, plan.steps, replayed=False)
        del launches[:]
        from_python(buffers)
        wanted = launches[:]
        segment(buffers)
        for start in range(0, segment.count, 2):
            segment.run_part(buffers, start, 2)
        assert len(wanted) == len(plan.steps) and launches == wanted * 3
    assert harness.plans == 1


def test_uncompiled_work_that_recurs_makes_the_same_calls_from_a_table(stand_in, launches, monkeypatch):
    from parigrad.backends.cuda.call_table import CallTable

    def chain(x, w, bias):
        for _ in range(12):
            x = pg.tanh(pg.nn.functional.linear(x, w, bias))
        return x

    backend, tabled, run = backends.backend_for(backends.current_device()), [], CallTable.run
    monkeypatch.setattr(CallTable, "run", lambda *arguments: tabled.append(1) or run(*arguments))
    plan = trace_to_graph(chain, pg.ones((40, 16)), pg.ones((16, 16)), pg.ones(16)).plan()
    segment, logs = backend.load(plan, plan.steps, replayed=False), []
    for turn in range(120):
        buffers = [Buffer(None, (1 + n + turn % 2) << 32, 1 << 32, None) for n in range(5)]
        del launches[:]
        segment(buffers) if turn % 3 else backend._launch_in_parts(segment, buffers)
        logs.append(launches[:])
        assert turn > 3 or not tabled
    assert tabled and len(logs[0]) == len(plan.steps) and logs[0] != logs[1] and logs == logs[:2] * 60


def test_new_sizes_make_no_descriptors_and_equal_products_share_a_choice(stand_in, launches):
    def shapes(rows):
        return [(rows, 16), (16, 16), (16, 16)]

    harness = Sized(lambda x, v, w: x @ v @ w, shapes, backends.current_device())
    buffers = slots_of(harness.executable((100,)))
    objects = set(stand_in.blas.objects)
    for rows in range(100, 150):
        harness.executable((rows,)).commands.segments[0](buffers)
    assert (len(launches), stand_in.blas.choices, set(stand_in.blas.objects)) == (100, 50, objects)


def test_convolutions_run_in_their_turn_between_tables(stand_in, launches, monkeypatch):
    from parigrad.backends.cuda.cudnn import Choice

    backend = backends.backend_for(backends.current_device())
    backend.target = dataclasses.replace(backend.target, libraries=(CUBLAS, CUDNN))
    monkeypatch.setattr("parigrad.library.convolution.vendor.is_faster_in_cudnn", lambda problem: True)
    monkeypatch.setattr(backend._cudnn, "choose", lambda problem: Choice(problem.images, 64, (), None))
    monkeypatch.setattr(backend._cudnn, "run", lambda choice, addresses, _: launches.append((choice.plan, addresses)))

    def network(x, w):
        return pg.tanh(pg.nn.functional.conv2d(pg.tanh(x), w, padding=1)) @ x[0, 0].T

    harness = Sized(network, lambda batch: [(batch, 8, 10, 12), (16, 8, 3, 3)], backend.device)
    for batch in (20, 31):
        executable = harness.executable((batch,))
        plan, buffers, (segment,) = executable.plan, slots_of(executable), executable.commands.segments
        del launches[:]
        backend.load(plan, plan.steps, replayed=False)(buffers)
        wanted = launches[:]
        segment(buffers)
        for count in (1, 2, 3):
            for start in range(0, segment.count, count):
                segment.run_part(buffers, start, count)
        assert launches == wanted * 5 and wanted[1][0] == (batch, 8, 10, 12) and len(wanted) > 3


def test_a_call_that_fails_in_a_table_is_named_and_ends_it(stand_in, launches):
    executable = sized_products().executable((41, 3))
    stand_in.blas.status = 13
    with pytest.raises(pg.DeviceError, match="cublasLtMatmul failed with status 13"):
        executable.commands.segments[0](slots_of(executable))
    assert [type(x[0][0]) is dict for x in launches].count(True) == 1 and stand_in.contexts == ["PyTorch's"]


def test_a_real_driver_keeps_another_librarys_context_current():
    with require("cuda"):
        from parigrad.backends.cuda.context import checked

        before, x = int(checked(driver.cuCtxGetCurrent())), pg.ones((50, 50))
        other = checked(driver.cuCtxCreate(*[None] * (driver.CUDA_VERSION >= 13000), 0, 0))
        try:
            for use in (lambda x: two_kernels(x @ x), *[pg.compile(lambda x: two_kernels(x @ x))] * 3):
                assert use(x).tolist() == [(50 - 2500) * 50] * 50
                assert int(checked(driver.cuCtxGetCurrent())) == int(other)
        finally:
            checked(driver.cuCtxDestroy(other))
        assert int(checked(driver.cuCtxGetCurrent())) == before
