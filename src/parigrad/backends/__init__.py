"""The back ends, each loaded when its device is first used."""

import functools
import importlib
import os
import threading
from typing import Any

from parigrad.backends.base import Backend
from parigrad.core.devices import CPU, Device, as_device
from parigrad.core.errors import DeviceError
from parigrad.core.launcher import place_on_host
from parigrad.core.modes import modes

# By kind of device, best first: a module with `count()`, `why_absent()` and `create(device)`.
PROVIDERS = {kind: f"parigrad.backends.{kind}" for kind in ("cuda", "webgpu", "cpu")}

_loaded: dict[Device, Backend] = {}
_loading = threading.RLock()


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


def _devices_of(kind: str) -> list[Device]:
    return [as_device(f"{kind}:{ordinal}") for ordinal in range(_provider(kind).count())]


def present_devices() -> list[Device]:
    """Best first. A software adapter comes after the cpu, which it only imitates."""
    devices = [device for kind in PROVIDERS for device in _devices_of(kind)]
    return sorted(devices, key=lambda device: device.kind == "webgpu" and _provider("webgpu").is_software(device))


@functools.cache
def _best_device() -> Device:
    if _devices_of("cuda"):
        return available("cuda")
    return present_devices()[0] if _provider("webgpu").may_have_gpu() else CPU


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
    return _best_device()
