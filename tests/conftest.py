"""Runs each test that takes `device` on every device, verifies every pass, and keeps a kernel cache of its own."""

import math
import os
import random
import tempfile
from collections import defaultdict

import pytest
from devices import DEVICES, require

import parigrad as pg
from parigrad.compiler import pipeline, verifier
from parigrad.ir.verifier import verify_kernel
from parigrad.library import impl
from parigrad.runtime import sized, stored_executables
from parigrad.tracing.trace import Trace

_cache = tempfile.TemporaryDirectory(prefix="parigrad-tests-")
os.environ.setdefault("PARIGRAD_CACHE_DIR", _cache.name)
pipeline.run_pass = verifier.run_verified


def _fail_with(error):
    raise error


sized.on_failure = _fail_with


def _check_round_trip(slot, executable):
    content = stored_executables.encode(executable, slot)
    again = stored_executables.decode(content, slot, executable.plan.recorded)
    assert (again.plan == executable.plan or repr(again.plan) == repr(executable.plan)) and [
        *again.kernels.values()
    ] == [*executable.kernels.values()]


# Tests patch passes and templates, which no key on the disk covers. Processes that they start use the disk as usual.
stored_executables.recall, stored_executables.store = lambda slot, recorded: None, _check_round_trip
stored_executables.recall_sized, stored_executables.store_sized = lambda slot: None, lambda slot, executable: None
impl.verify_kernel = verify_kernel


@pytest.fixture(params=DEVICES)
def device(request):
    """The default device for the length of the test."""
    with require(request.param):
        yield request.param


@pytest.fixture
def on_cpu():
    """For a test in which the device has no say."""
    with pg.default_device("cpu"):
        yield


@pytest.fixture
def traces(monkeypatch):
    """Grows whenever a compiled function's Python code runs. A counter in that code would make it run at each call."""
    runs, run = [], Trace.run
    monkeypatch.setattr(Trace, "run", lambda *args: runs.append(1) or run(*args))
    return runs


@pytest.fixture
def whole_sample(monkeypatch):
    """Or `parigrad train` would cut its sample short on a busy device, at a place that varies."""
    monkeypatch.setattr("parigrad.cli.training_job._SAMPLE_SECONDS", math.inf)


@pytest.fixture
def natively(device):
    """As `device`, and fails a test in which anything fell back to the host."""
    before = pg.stats(device).host_fallbacks
    yield device
    assert pg.stats(device).host_fallbacks == before


def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(share, on=devices)`, the default run keeps a seeded share of those devices' cases.

    Any other test keeps a third of its cases on webgpu, whose software driver compiles slowly. A test that
    runs others again under another setting thins them all with PARIGRAD_TEST_SHARE.
    """
    if os.environ.get("PARIGRAD_TEST_FULL") == "1":
        return
    groups = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("sampled", pytest.mark.sampled(1 / 3).mark)
        device = getattr(getattr(item, "callspec", None), "params", {}).get("device")
        if device in mark.kwargs.get("on", ("webgpu",)):
            groups[item.nodeid.partition("[")[0], device, mark.args[0]].append(item)
    dropped = {
        item
        for (name, device, share), cases in groups.items()
        for item in random.Random(f"{name} {device}").sample(cases, len(cases) - math.ceil(share * len(cases)))
    }
    share = float(os.environ.get("PARIGRAD_TEST_SHARE", 1))
    dropped |= {item for item in items if random.Random(item.nodeid).random() >= share}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
