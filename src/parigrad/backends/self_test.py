"""Has a GPU pass a test before it becomes the default device, and remembers the verdict.

The test runs in a process of its own. A driver that crashes or hangs then takes only that with it, and this process's
random stream, statistics, modes and traces are never touched.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from parigrad.backends import disk_cache
from parigrad.core.devices import Device
from parigrad.core.version import __version__

TIMEOUT_SECONDS = 30.0  # Far more than it takes, since a first start may read NVIDIA's libraries over a network.
RETRY_SECONDS = 3600.0  # After a failure that may not recur, and that is slow to find anew.
_PROGRAM = "parigrad.cli.self_test"


class Verdict(NamedTuple):
    failure: str | None
    lifetime: float  # The seconds for which it is remembered.


def _key(identity: str) -> str:
    return f"self-test {__version__} {identity}"


def _recall(key: str) -> Verdict | None:
    if (stored := disk_cache.recall(key)) is None:
        return None
    failure, lifetime, made = json.loads(stored)
    return Verdict(failure, lifetime) if abs(time.time() - made) < lifetime else None


def _store(key: str, verdict: Verdict) -> None:
    disk_cache.store(key, json.dumps([*verdict, time.time()]).encode())


def why_failed(device: Device, identity: str) -> str | None:
    """`identity` names the adapter, its driver and whatever else decides which code runs."""
    if (verdict := _recall(key := _key(identity))) is None:
        with _turn(key):
            if (verdict := _recall(key)) is None:
                _store(key, verdict := _run(device))
    return verdict.failure


def forget_failure(identity: str) -> None:
    if (verdict := _recall(key := _key(identity))) is not None and verdict.failure is not None:
        _store(key, verdict._replace(lifetime=0))


@contextlib.contextmanager
def _turn(key: str) -> Iterator[None]:
    """Of processes that start together, one tests and the rest wait. Without the lock, each would test."""
    import filelock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Which includes its timeout.
            (path := disk_cache.path_of(key).with_suffix(".lock")).parent.mkdir(0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path, timeout=2 * TIMEOUT_SECONDS))
        yield


def _run(device: Device) -> Verdict:
    import subprocess

    if getattr(sys, "frozen", False) or not sys.executable:  # A bundled program would start itself again.
        return Verdict("this program has no Python interpreter to run it with", 0)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM, f"{device.kind}:{device.ordinal}"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A Ctrl-C that this process handles must not end it.
        )
    except OSError as error:
        return Verdict(f"its process did not start ({error})", 0)
    try:
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Verdict(f"it had not ended after {TIMEOUT_SECONDS:.0f} seconds", RETRY_SECONDS)
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never die.
            process.communicate(timeout=1)
    with contextlib.suppress(ValueError, TypeError, IndexError):
        return Verdict(*json.loads(output.splitlines()[-1]))
    status = process.returncode
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    was_ended = status < 0 and -status in (signal.SIGKILL, signal.SIGTERM)  # As when the host is out of memory.
    return Verdict(f"its process died ({how})", 0 if was_ended else RETRY_SECONDS)
