"""The webgpu back end: WGSL through wgpu, on Vulkan, Metal or DX12."""

import glob
import platform
import sys

from parigrad.backends.base import Backend
from parigrad.backends.webgpu.adapters import abilities, adapters
from parigrad.core.devices import Device, as_device
from parigrad.core.errors import DeviceError

_CURE = "Install your GPU's driver (on Debian or Ubuntu: apt install mesa-vulkan-drivers), or use the device 'cpu'."


def count() -> int:
    return len(adapters())


def why_absent() -> str:
    return f"no Vulkan, Metal or DX12 driver was found. {_CURE}"


def may_have_gpu() -> bool:
    """A quick look, since loading the drivers takes up to a second."""
    nodes = ("dri/renderD*", "nvidia*", "dxg", "kgsl*", "mali*")
    return sys.platform != "linux" or any(glob.glob(f"/dev/{node}") for node in nodes)


def is_software(device: Device) -> bool:
    return adapters()[device.ordinal].info["adapter_type"] == "CPU"


def identity(device: Device) -> str:
    """Metal has no version but that of the system."""
    import wgpu

    adapter = adapters()[device.ordinal]
    features = sorted(abilities(adapter).features)
    return f"{sorted(adapter.info.items())} {features} {wgpu.__version__} {platform.mac_ver()[0]}"


def held_to_vulkan(named: Device) -> Device:
    """The webgpu device that "vulkan:n" stands for, which from then on equals that name too."""
    ordinals = [number for number, adapter in enumerate(adapters()) if adapter.info["backend_type"] == "Vulkan"]
    if named.ordinal >= len(ordinals):
        reason = f"use an index below {len(ordinals)}." if ordinals else f"no Vulkan driver was found. {_CURE}"
        raise DeviceError(f"{named} is not available: {reason}")
    device = as_device(f"webgpu:{ordinals[named.ordinal]}")
    device.aliases = (str(named), f"vulkan:{named.ordinal}")
    return device


def create(device: Device) -> Backend:
    from parigrad.backends.webgpu.backend import WebGpuBackend

    return WebGpuBackend(device, adapters()[device.ordinal])
