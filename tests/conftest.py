"""Runs each test that takes `device` on every device, and keeps the kernel cache out of the user's."""

import os
import tempfile

import pytest

import parigrad as pg

_cache = tempfile.TemporaryDirectory(prefix="parigrad-tests-")
os.environ.setdefault("PARIGRAD_CACHE_DIR", _cache.name)

DEVICES = os.environ.get("PARIGRAD_TEST_DEVICES", "cpu,cuda,webgpu").split(",")


@pytest.fixture(params=DEVICES)
def device(request):
    """The default device for the length of the test."""
    try:
        scope = pg.default_device(request.param)
    except pg.DeviceError as error:
        pytest.skip(str(error))
    with scope:
        yield request.param
