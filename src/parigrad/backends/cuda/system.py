"""What NVIDIA's driver tells of itself and its GPUs, with no Python package and no context."""

import ctypes
import functools
import os
from typing import Any

_CAPABILITY_ATTRIBUTES = 75, 76  # From cuda.h: major and minor.
_NVML_NO_ATTACH = 2  # From nvml.h: it leaves the GPUs asleep.


def _load(posix_name: str, windows_name: str) -> Any:
    try:
        return ctypes.CDLL(windows_name if os.name == "nt" else posix_name)
    except OSError:
        return None


@functools.cache
def driver() -> Any:
    return _load("libcuda.so.1", "nvcuda.dll")


def _number(function: str, *arguments: int) -> int:
    """Zero if there is no driver, or the call fails."""
    result = ctypes.c_int()
    return 0 if driver() is None or getattr(driver(), function)(ctypes.byref(result), *arguments) else result.value


def cuda_version() -> int:
    """The newest that the driver supports, such as 12080 for 12.8."""
    return _number("cuDriverGetVersion")


def gpu_count() -> int:
    return 0 if driver() is None or driver().cuInit(0) else _number("cuDeviceGetCount")


def capability(ordinal: int) -> tuple[int, ...]:
    gpu = _number("cuDeviceGet", ordinal)
    return tuple(_number("cuDeviceGetAttribute", attribute, gpu) for attribute in _CAPABILITY_ATTRIBUTES)


def uuid(ordinal: int) -> str:
    driver().cuDeviceGetUuid(found := ctypes.create_string_buffer(16), _number("cuDeviceGet", ordinal))
    return found.raw.hex()


def release() -> str:
    """Such as "580.65.06". Only the management library knows it, and some containers lack that."""
    text = ctypes.create_string_buffer(80)
    if (nvml := _load("libnvidia-ml.so.1", "nvml.dll")) is not None and not nvml.nvmlInitWithFlags(_NVML_NO_ATTACH):
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode()
