"""Which devices the tests use, and what happens when one is absent: as in users' own tests."""

from parigrad.backends import available, webgpu
from pytest_parigrad import DEVICES, REQUIRED, require

__all__ = ["DEVICES", "REQUIRED", "is_software", "is_webgpu", "require"]


def is_webgpu(name):
    return name in ("webgpu", "vulkan")


def is_software(name):
    """Whether it is a driver that runs on the processor, and compiles slowly."""
    return is_webgpu(name) and webgpu.is_software(available(name))
