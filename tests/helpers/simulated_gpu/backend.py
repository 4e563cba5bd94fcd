"""The simulated GPU as the device `cuda`."""

import dataclasses
from contextlib import contextmanager

import numpy as np
import pytest

import parigrad as pg
from parigrad import backends
from parigrad.backends import cuda
from parigrad.backends.base import Speed
from parigrad.backends.cuda import target
from parigrad.backends.submission_thread import ThreadedBackend
from parigrad.core.devices import as_device
from parigrad.core.dtypes import float32, float64, uint8, uint32
from parigrad.ir.interpreter.machine import KernelInterpreter, truncated
from parigrad.library.convolution.vendor import library_products
from parigrad.library.target import CUDNN
from parigrad.parity.reference.fused import strided
from parigrad.runtime import plan_cache

TARGET = target.make_target("sm_90")
ARCHITECTURE, GPU = TARGET.architecture, TARGET.gpu


def _library_matmul(call, arguments):
    """As coarse as cuBLASLt may be: tensor cores cut operands to tf32, and truncate after every 8 products."""
    a, b, *bias = (strided(flat.view(x.dtype), x.layout) for flat, x in zip(arguments, call.operands, strict=False))
    if call.attr("tf32"):
        a, b = ((x.view(uint32) & 0xFFFFE000).view(float32) for x in (a, b))
    if a.dtype is float64 or (a.dtype is float32 and not call.attr("tf32")):
        total = a @ b
    else:
        total, a, b = np.zeros((), float32), a.astype(float64), b.astype(float64)
        for k in range(0, a.shape[-1], 8):
            total = truncated(total + a[..., k : k + 8] @ b[..., k : k + 8, :])
    arguments[-1].view(call.results[0].dtype)[:] = sum((x.astype(total.dtype) for x in bias), total).ravel()


def _library_convolution(call, arguments):
    pairs = zip(arguments, call.operands, strict=False)
    operands = (strided(flat.view(x.dtype), x.layout).astype(float64) for flat, x in pairs)
    arguments[-1].view(call.results[0].dtype)[:] = library_products(*operands, **dict(call.attrs)).ravel()


class _Done(list):
    """A fence, which holds its report."""

    def is_done(self):
        return True

    def block(self):
        pass

    def wait(self):
        return self


class SimulatedGpu(ThreadedBackend):
    segments_ahead, takes_sizes = 1, True
    description, driver, features, speed, cache_limit = "a simulated GPU", "NumPy", (), Speed(1e13, 1e14, 1e12), 0
    target, compiler_identity = TARGET, "none"

    def __init__(self):
        super().__init__(as_device("cuda"))
        self._launchers = {}

    def reserve(self, nbytes):
        memory = np.full(nbytes, 0xFF, uint8)
        return memory.ctypes.data, memory

    def free(self, handle):
        pass

    def total_bytes(self):
        return None

    def _write(self, buffer, offset, values):
        buffer.handle[offset : offset + values.nbytes] = values.reshape(-1).view(uint8)

    def read(self, buffer, offset, array_type):
        self.finish_on_host()
        return (
            buffer.handle[offset : offset + array_type.nbytes].copy().view(array_type.dtype).reshape(array_type.shape)
        )

    def _copy(self, target, source, nbytes):
        target.handle[:nbytes] = source.handle[:nbytes]

    def _mark(self, report, count):
        return _Done(report.handle[: 8 * count].view(np.int64).tolist() if count else [])

    def library_of(self, step):
        return self.target.library_of(step.spec)

    def source(self, step):
        if self.library_of(step):
            return ""
        return target.generate(step.kernel_spec, target.table_sets(step), TARGET).text

    def _launcher(self, step):
        spec = step.kernel_spec
        if library := self.target.library_of(spec):
            run = _library_convolution if library == CUDNN else _library_matmul
            return np.errstate(all="ignore")(lambda arguments: run(spec, arguments))
        if spec not in self._launchers:
            self._launchers[spec] = target.build_kernel(spec, TARGET)
        kernel = self._launchers[spec]
        kernel = dataclasses.replace(kernel, programs=step.bound(kernel.programs), sizes=step.bound(kernel.sizes))
        return lambda arguments: KernelInterpreter(kernel, arguments).run()

    def load(self, plan, steps, replayed, table=None):
        launchers = [self._launcher(step) for step in steps]

        def run(buffers):
            for step, launch in zip(steps, launchers, strict=True):
                for regions in step.arguments:
                    launch([buffers[slot].handle[start : start + nbytes] for (slot, start), nbytes in regions])

        return run

    def _wait_for_device(self):
        pass


_SIMULATED = SimulatedGpu()


@contextmanager
def simulated_cuda(has_cudnn=False):
    """Makes it the default device."""
    if cuda.count():
        pytest.skip("a real GPU is present, whose cached programs the simulated one would share")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backends._loaded, _SIMULATED.device, _SIMULATED)
        if has_cudnn:
            patch.setattr(_SIMULATED, "target", target.make_target(ARCHITECTURE, has_cudnn=True))
            patch.setattr(plan_cache, "_caches", {})
        with pg.default_device("cuda"):
            yield
