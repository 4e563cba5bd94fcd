"""The hardware and the versions that a table's figures belong to."""

import contextlib
import ctypes
import os
import platform
import re
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import parigrad as pg
from parigrad.backends import available, backend_for


def processor():
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def keep_freed_memory():
    """Otherwise glibc maps each large result anew, and the peers' time goes to page faults that our cache spares us."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in (trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(option, value)


def describe(devices):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = {"host": f"{processor()}, {cores} cores, {platform.system()}"}
    for device in sorted(filter(pg.is_available, devices)):
        facts[device] = backend_for(available(device)).description
    versions = [f"Python {platform.python_version()}", f"parigrad {pg.__version__}"]
    for package in ("numpy", "torch", "jax"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return facts | {"versions": ", ".join(versions)}


@contextlib.contextmanager
def empty_cache():
    """In the block, parigrad finds no plan and no kernel on the disk."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PARIGRAD_CACHE_DIR=folder):
        yield
