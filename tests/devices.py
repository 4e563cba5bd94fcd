"""Which devices the tests use, and what happens when one is absent: as in users' own tests."""

from pytest_parigrad import DEVICES, REQUIRED, require

__all__ = ["DEVICES", "REQUIRED", "is_webgpu", "require"]


def is_webgpu(name):
    return name in ("webgpu", "vulkan")
