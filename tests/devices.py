"""Which devices the tests use, and what happens when one is absent."""

import os

import pytest

import parigrad as pg

DEVICES = os.environ.get("PARIGRAD_TEST_DEVICES", "cpu,cuda,webgpu").split(",")
REQUIRED = os.environ.get("PARIGRAD_TEST_REQUIRE", "").split(",")


def require(name):
    """A scope with this default device. An absent device skips the test, or fails it if the device is required."""
    try:
        return pg.default_device(name)
    except pg.DeviceError as error:
        reason = str(error)
    return (pytest.fail if name in REQUIRED else pytest.skip)(reason)


def is_webgpu(name):
    return name in ("webgpu", "vulkan")
