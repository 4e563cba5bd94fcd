"""Runs each test that takes `device` on every device, and keeps the kernel cache out of the user's."""

import os
import tempfile
from collections import OrderedDict

import pytest
from devices import DEVICES, require

import parigrad as pg
from parigrad.runtime import programs

_cache = tempfile.TemporaryDirectory(prefix="parigrad-tests-")
os.environ.setdefault("PARIGRAD_CACHE_DIR", _cache.name)


@pytest.fixture(params=DEVICES)
def device(request):
    """The default device for the length of the test."""
    programs._shapes_seen.clear()  # Or earlier tests' shapes would decide which kernels this one gets.
    with require(request.param):
        yield request.param


@pytest.fixture
def padding(monkeypatch):
    """Small uncompiled work takes the kernels that many shapes share from the start. Gives the programs that did."""
    monkeypatch.setattr(programs, "_SHAPES_BEFORE_PADDING", 0)
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    monkeypatch.setattr(programs, "_padded", padded := OrderedDict())
    return padded


@pytest.fixture
def natively(device):
    """As `device`, and fails a test in which anything fell back to the host."""
    before = pg.stats(device).host_fallbacks
    yield device
    assert pg.stats(device).host_fallbacks == before
