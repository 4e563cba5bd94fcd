"""One GPU's context and stream, with checked calls into the driver."""

import os
import time
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from parigrad.backends.cuda.target import describe_gpu
from parigrad.core.errors import DeviceError, OutOfMemoryError

SUCCESS = driver.CUresult.CUDA_SUCCESS
OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY
_SPIN_SECONDS = 0.01
_DEPENDENT_LAUNCH_IN_GRAPHS = 12030  # The first driver that can capture them.


def checked(returned: tuple[Any, ...]) -> Any:
    """The first result of a driver call, if it has one."""
    if (status := returned[0]) == SUCCESS:
        return returned[1] if len(returned) > 1 else None
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError("out of memory on cuda. Use a smaller batch or model, or end other programs on the GPU.")
    raise DeviceError(f"cuda: the driver reported {status.name}. Restart the program, or use the device 'cpu'.")


def poll_until(is_done: Callable[[], bool]) -> None:
    """The driver's own waits are deaf to Ctrl-C. A short wait spins, as they do; a long one ends about 1% late."""
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, 0.01))


class Context:
    """Current for the calling thread within a `with` block. Other libraries, such as PyTorch, take the current
    context for their current device, so it is put back afterwards."""

    def __init__(self, ordinal: int) -> None:
        checked(driver.cuInit(0))
        self._device = checked(driver.cuDeviceGet(ordinal))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._is_forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))
        apart = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        with self:
            self.stream, self.side_stream = (checked(driver.cuStreamCreate(apart)) for _ in range(2))
        self.name = checked(driver.cuDeviceGetName(128, self._device)).split(b"\0")[0].decode()
        self.total_bytes: int = checked(driver.cuDeviceTotalMem(self._device))
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.architecture = f"sm_{major}{minor}"
        self.gpu = describe_gpu(major, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        if checked(driver.cuDriverGetVersion()) < _DEPENDENT_LAUNCH_IN_GRAPHS:
            self.gpu = self.gpu._replace(has_dependent_launch=False)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(driver.cuDeviceGetAttribute(attribute, self._device))

    def __enter__(self) -> None:
        if self._is_forked:
            raise DeviceError("cuda cannot be used in a forked child. Start processes with multiprocessing's 'spawn'.")
        if (returned := driver.cuCtxPushCurrent(self._context))[0]:
            checked(returned)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        driver.cuCtxPopCurrent()

    def synchronize(self) -> None:
        with self:
            poll_until(lambda: driver.cuStreamQuery(self.stream)[0] != NOT_READY)
            checked(driver.cuStreamSynchronize(self.stream))
