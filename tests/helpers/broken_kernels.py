"""A device whose `maximum` gives the minimum, for tests of what is reported about it."""

import contextlib

import pytest

from parigrad.backends import backend_for, current_device
from parigrad.ir import arithmetic
from parigrad.runtime import plan_cache

_LOADED = {"cpu": "_kernels", "cuda": "_launchers", "webgpu": "_pipelines"}


@contextlib.contextmanager
def broken_maximum():
    """On the default device. No kernel that was made outside serves inside, nor the other way round."""
    backend = backend_for(current_device())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(arithmetic._EXACT, "maximum", arithmetic._EXACT["minimum"])
        patch.setattr(backend, _LOADED[backend.device.kind], {})
        patch.setattr(plan_cache, "_caches", {})
        yield
