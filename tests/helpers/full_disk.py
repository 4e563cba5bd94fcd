"""Makes writes fail as they do on a full disk, for root too."""

from contextlib import contextmanager

import pytest


@contextmanager
def files_limited_to(nbytes):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
