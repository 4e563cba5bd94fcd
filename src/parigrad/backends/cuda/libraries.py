"""Finds NVIDIA's libraries, in their wheels or in an installed toolkit."""

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from parigrad.backends.cuda import INSTALL
from parigrad.core.errors import DeviceError


def library_path(name: str) -> str:
    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError:
        raise DeviceError(f"cuda: NVIDIA's {name} library is missing. {INSTALL}") from None
