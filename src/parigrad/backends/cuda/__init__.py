"""The cuda back end: CUDA C++ through NVRTC, cuBLASLt, cuDNN, and CUDA graphs."""

import ctypes
import functools
import importlib.util
import os

from parigrad.backends.base import Backend
from parigrad.core.devices import Device

INSTALL = "Run: pip install 'parigrad[cuda]' (in a checkout: pip install '.[cuda]')."
_LEAST_DRIVER = 13000


@functools.cache
def _probe() -> tuple[int, str]:
    """The number of usable GPUs, and why if there is none. It loads only the driver, so it is quick."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0, "no NVIDIA driver was found. Install one, or use the device 'cpu'."
    devices, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(devices)) or not devices.value:
        return 0, "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device 'cpu'."
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _LEAST_DRIVER:
        return 0, "the NVIDIA driver is older than CUDA 13. Install release 580 or later, or use the device 'cpu'."
    if not all(map(importlib.util.find_spec, ("cuda", "cuda.bindings", "cuda.pathfinder"))):
        return 0, f"NVIDIA's Python packages are missing. {INSTALL}"
    return devices.value, ""


def count() -> int:
    return _probe()[0]


def why_absent() -> str:
    return _probe()[1]


def create(device: Device) -> Backend:
    from parigrad.backends.cuda.backend import CudaBackend

    return CudaBackend(device)
