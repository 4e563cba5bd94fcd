"""A pytest plugin with the `device` fixture.

pytest loads it into every project beside parigrad, so it lies outside that package, and imports it only on use.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import pytest

__all__ = ["device"]


def _names(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


DEVICES = _names("PARIGRAD_TEST_DEVICES") or ["cpu", "cuda", "webgpu"]
REQUIRED = _names("PARIGRAD_TEST_REQUIRE")


def require(name: str) -> AbstractContextManager[Any]:
    """A scope with this default device. An absent device skips the test, or fails it if the device is required."""
    import parigrad as pg
    from parigrad.backends import PROVIDERS

    try:
        return pg.default_device(name)
    except pg.DeviceError as error:
        reason = str(error)
    is_misspelt = name.partition(":")[0] not in (*PROVIDERS, "vulkan")
    if name in REQUIRED or is_misspelt:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(params=DEVICES)
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the test on each of parigrad's devices, with that device as the default. An absent one is skipped."""
    with require(request.param):
        yield request.param
