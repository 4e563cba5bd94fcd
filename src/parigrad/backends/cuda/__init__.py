"""The cuda back end: CUDA C++ through NVRTC, cuBLASLt, cuDNN, and CUDA graphs."""

import functools
import importlib.util

from parigrad.backends.base import Backend
from parigrad.backends.cuda import libraries, system
from parigrad.core.devices import Device
from parigrad.core.errors import DeviceError

_MIN_CAPABILITY = 7, 5
_MIN_DRIVER = 12000


def _has_packages() -> bool:
    return all(map(importlib.util.find_spec, ("cuda", "cuda.bindings", "cuda.pathfinder")))


def _bindings_version() -> str:
    return importlib.import_module("cuda.bindings").__version__


def _why_too_old(ordinal: int) -> str | None:
    if (capability := system.capability(ordinal)) >= _MIN_CAPABILITY:
        return None
    return "the GPU has compute capability {}.{}, and {}.{} is needed. Use the device 'webgpu' or 'cpu'.".format(
        *capability, *_MIN_CAPABILITY
    )


@functools.cache
def _probe() -> tuple[int, str]:
    """The number of GPUs, or why none is usable. It makes no context, so it is quick."""
    if system.driver() is None:
        return 0, "no NVIDIA driver was found. Install one, or use the device 'cpu'."
    if not (gpus := system.gpu_count()):
        return 0, "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device 'cpu'."
    if all(map(_why_too_old, range(gpus))):
        return 0, str(_why_too_old(0))
    if system.cuda_version() < _MIN_DRIVER:
        return 0, "the NVIDIA driver is older than CUDA 12. Install release 525 or later, or use the device 'cpu'."
    if not _has_packages():
        return 0, f"NVIDIA's Python packages are missing. {libraries.how_to_install()}"
    return (0, why) if (why := libraries.why_too_new("cuda-bindings", int(_bindings_version()[:2]))) else (gpus, "")


def count() -> int:
    return _probe()[0]


def why_absent() -> str:
    return _probe()[1]


def is_expected() -> bool:
    """Whether the user has a GPU and the packages for it, and should therefore hear why it is not the default."""
    return system.gpu_count() > 0 and _has_packages()


def _check_age(device: Device) -> None:
    if why := _why_too_old(device.ordinal):
        raise DeviceError(f"{device} is not available: {why}")


def identity(device: Device) -> str:
    _check_age(device)
    wheels = [libraries.in_wheel(name) for name in ("nvrtc", "cublasLt")]
    files = [(path.name, path.stat().st_size) for path in wheels if path is not None]
    return f"{system.uuid(device.ordinal)} {system.cuda_version()} {system.release()} {_bindings_version()} {files}"


def create(device: Device) -> Backend:
    _check_age(device)
    from parigrad.backends.cuda.backend import CudaBackend

    return CudaBackend(device)
