"""The back ends, each loaded when its device is first used."""

import contextlib
import functools
import importlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

from parigrad.backends import self_test
from parigrad.backends.base import Backend
from parigrad.core.devices import CPU, Device, as_device
from parigrad.core.errors import DeviceError
from parigrad.core.launcher import place_on_host
from parigrad.core.modes import modes

# By kind of device, best first: a module with `count()`, `why_absent()` and `create(device)`. Those for GPUs
# also have `identity(device)`, under which a self-test is remembered.
PROVIDERS = {kind: f"parigrad.backends.{kind}" for kind in ("cuda", "webgpu", "cpu")}

_loaded: dict[Device, Backend] = {}
_loading = threading.RLock()
_best: Device | None = None
_choosing = threading.Lock()
failures: dict[Device, str] = {}  # Why each GPU that was tried did not become the default.


def _provider(kind: str) -> Any:
    if kind not in PROVIDERS:
        raise DeviceError(f"there is no device {kind!r}. Use one of: {', '.join(sorted(PROVIDERS))}, vulkan.")
    return importlib.import_module(PROVIDERS[kind])


def backend_for(device: Device) -> Backend:
    if (backend := _loaded.get(device)) is not None:
        return backend
    with _loading:
        if device not in _loaded:
            _loaded[device] = _provider(available(device).kind).create(device)
        return _loaded[device]


@functools.cache
def _rank_on_host() -> int:
    return place_on_host().rank


def available(name: str) -> Device:
    """The named device, which must be present. Ranks on one host each take "cuda" to mean another of its GPUs."""
    device = as_device(name)
    if device is CPU:
        return device
    if type(name) is str and name == "cuda" and (rank := _rank_on_host()):
        device = as_device(f"cuda:{rank % max(1, _provider('cuda').count())}")
    if device.kind == "vulkan":
        return _provider("webgpu").held_to_vulkan(device)
    if device not in _loaded:
        provider = _provider(device.kind)
        if (count := provider.count()) == 0:
            raise DeviceError(f"{device} is not available: {provider.why_absent()}")
        if device.ordinal >= count:
            raise DeviceError(f"{device} is not available: use an index below {count}, such as '{device.kind}:0'.")
    return device


def is_available(name: str) -> bool:
    try:
        available(name)
    except DeviceError:
        return False
    return True


def _devices_of(kind: str) -> list[Device]:
    return [as_device(f"{kind}:{ordinal}") for ordinal in range(_provider(kind).count())]


def present_devices() -> list[Device]:
    """Best first, as for the default. A software adapter comes after the cpu, which it only imitates."""
    devices, best = [device for kind in PROVIDERS for device in _devices_of(kind)], _best_device()
    return sorted(devices, key=lambda device: (device is not best, device in failures, _is_software(device)))


def _is_software(device: Device) -> bool:
    return device.kind == "webgpu" and _provider("webgpu").is_software(device)


def _gpus(reasons: list[str]) -> Iterator[Device]:
    """Best first, and a rank's own before the others. It loads no more drivers than it must."""
    try:
        if devices := _devices_of("cuda"):
            own = available("cuda").ordinal
            yield from devices[own:] + devices[:own]
        elif _provider("cuda").is_expected():
            reasons.append(f"cuda is not available: {_provider('cuda').why_absent()}")
    except Exception as error:  # Drivers and their packages fail in ways of their own.
        reasons.append(f"cuda failed to load: {error!r}.")
    try:
        if _provider("webgpu").may_have_gpu():
            yield from (device for device in _devices_of("webgpu") if not _is_software(device))
    except Exception as error:
        reasons.append(f"webgpu failed to load: {error!r}.")


def _why_unfit(device: Device) -> str | None:
    try:
        failure = self_test.why_failed(device, _provider(device.kind).identity(device))
    except DeviceError as error:
        return str(error)
    except Exception as error:
        return f"{device} failed to load: {error!r}."
    return failure and f"{device} failed its self-test: {failure}."


def _best_device() -> Device:
    """The first GPU that passes its self-test, or else the cpu."""
    global _best
    with _choosing:
        if _best is None:
            reasons: list[str] = []
            best = CPU
            for device in _gpus(reasons):
                if (why := _why_unfit(device)) is None:
                    best = device
                    break
                reasons.append(failures.setdefault(device, why))
            if reasons:
                cure = "`parigrad devices` tries again, and PARIGRAD_DEVICE chooses a device without a test."
                line = f"parigrad: the default device is {best}, because {' '.join(reasons)} {cure}"
                logging.getLogger("parigrad").warning(line)
            _best = best
        return _best


def forget_failed_self_tests() -> None:
    for device in _gpus([]):
        with contextlib.suppress(Exception):  # Choosing the default will report it.
            self_test.forget_failure(_provider(device.kind).identity(device))


def loaded_backends() -> list[Backend]:
    return list(_loaded.values())


def current_device() -> Device:
    """Where new arrays go."""
    if (device := modes.device) is not None:
        return device
    if name := os.environ.get("PARIGRAD_DEVICE"):
        try:
            return available(name)
        except DeviceError as error:
            raise DeviceError(f"PARIGRAD_DEVICE={name}: {error}") from None
    return _best or _best_device()
