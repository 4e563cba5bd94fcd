"""Device names."""

import re

import numpy as np

from parigrad.core.errors import DeviceError


class Device(str):
    """A device, such as `cpu` or `cuda:1`. There is one object for each, and it equals its names."""

    kind: str
    ordinal: int
    aliases: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is str and other in (str(self), f"{self.kind}:{self.ordinal}", *self.aliases)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return as_device, (str(self),)


_DEVICES: dict[tuple[str, int], Device] = {}
_NAMED: dict[str, Device] = {}


def as_device(name: str) -> Device:
    if isinstance(name, Device):
        return name
    if type(name) is str and (known := _NAMED.get(name)) is not None:
        return known
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name) if isinstance(name, str) else None
    if isinstance(name, np.dtype | type):
        raise DeviceError(f"{name!r} is a dtype, not a device name. To cast, use astype.")
    if match is None:
        raise DeviceError(f"{name!r} is not a device name. Use cpu, cuda or webgpu, with an optional index: 'cuda:1'.")
    kind, ordinal = match[1], int(match[2] or 0)
    device = Device(f"{kind}:{ordinal}" if ordinal else kind)
    device.kind, device.ordinal = kind, ordinal
    return _NAMED.setdefault(name, _DEVICES.setdefault((kind, ordinal), device))


CPU = as_device("cpu")
