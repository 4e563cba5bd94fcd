"""What the namespace says of itself."""

from typing import Any

from parigrad.arrays.data_types import isdtype
from parigrad.arrays.operands import chosen_device
from parigrad.backends import current_device, present_devices
from parigrad.core.devices import Device
from parigrad.core.dtypes import ALL_DTYPES, DType, complex64, float32, int64

__all__ = ["__array_api_version__", "__array_namespace_info__"]

__array_api_version__ = "2024.12"
VERSIONS_SERVED = ("2021.12", "2022.12", "2023.12", __array_api_version__)
_STANDARD_DTYPES = [dtype for dtype in ALL_DTYPES if dtype.kind in "biuc" or dtype.name in ("float32", "float64")]


class Info:
    """The standard's inspection functions."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}  # NumPy reads no more.

    def default_device(self) -> Device:
        return current_device()

    def devices(self) -> list[Device]:
        return present_devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        chosen_device(device)
        return {"real floating": float32, "complex floating": complex64, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """Only those that the standard names, as it requires. Every device has them all."""
        chosen_device(device)
        return {dtype.name: dtype for dtype in _STANDARD_DTYPES if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    return Info()
