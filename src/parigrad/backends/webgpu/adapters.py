"""Finds the adapters, and works out what each can do."""

import contextlib
import functools
import os
from typing import Any, NamedTuple

from parigrad.core.errors import DeviceError

_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_APIS = ("Vulkan", "Metal", "D3D12")  # Not OpenGL, whose compute shaders lack too much.
OPTIONAL_FEATURES = {
    "float16": "shader-f16",
    "int64": "shader-int64",
    "subgroups": "subgroup",
    "timestamps": "timestamp-query",
}
_SOFTWARE_TRIPS = 60000  # Mesa's software driver silently ends a thread's loops after 65,535 trips in all.


@functools.cache
def adapters() -> list[Any]:
    """Best first, with software adapters last."""
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa's layer that looks for a display would print errors.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with contextlib.suppress(RuntimeError):  # The program may have made wgpu's instance already.
        set_instance_extras(backends=["Primary"])
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] in _APIS]
    return sorted(found, key=lambda x: (_RANKS.get(x.info["adapter_type"], 2), _APIS.index(x.info["backend_type"])))


class Abilities(NamedTuple):
    features: frozenset[str]  # Of `OPTIONAL_FEATURES`.
    bindings: int
    binding_bytes: int  # A power of two.
    shared_bytes: int
    threads: int
    grid: int
    trips: int | None  # The most loop trips of one thread, if there is a limit.


def abilities(adapter: Any) -> Abilities:
    unwanted = {name.strip() for name in os.environ.get("PARIGRAD_WEBGPU_WITHOUT", "").split(",")} - {""}
    if unknown := unwanted - set(OPTIONAL_FEATURES):
        raise DeviceError(
            f"PARIGRAD_WEBGPU_WITHOUT names {', '.join(unknown)}. Use any of: {','.join(OPTIONAL_FEATURES)}."
        )
    limits = adapter.limits

    def power_of_two(*values: int) -> int:
        return 1 << (min(values).bit_length() - 1)

    return Abilities(
        frozenset(name for name, feature in OPTIONAL_FEATURES.items() if feature in adapter.features) - unwanted,
        # Metal counts the uniform buffer, and one of wgpu's own, against the same limit.
        min(limits["max-storage-buffers-per-shader-stage"] - 2 * (adapter.info["backend_type"] == "Metal"), 48),
        power_of_two(limits["max-storage-buffer-binding-size"], 1 << 30),
        limits["max-compute-workgroup-storage-size"],
        power_of_two(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], 256),
        min(limits["max-compute-workgroups-per-dimension"], 65535),
        _SOFTWARE_TRIPS if adapter.info["adapter_type"] == "CPU" else None,
    )
