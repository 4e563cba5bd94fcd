"""The cpu back end: LLVM IR through llvmlite, run by a native thread pool."""

from parigrad.backends.base import Backend
from parigrad.core.devices import Device


def count() -> int:
    return 1


def create(device: Device) -> Backend:
    from parigrad.backends.cpu.backend import CpuBackend

    return CpuBackend(device)
