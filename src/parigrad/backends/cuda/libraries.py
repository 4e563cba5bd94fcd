"""Finds NVIDIA's libraries, in their wheels or in an installed toolkit."""

import importlib.util
from pathlib import Path

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from parigrad.backends.cuda import INSTALL
from parigrad.core.errors import DeviceError


def library_path(name: str) -> str:
    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError:
        raise DeviceError(f"cuda: NVIDIA's {name} library is missing. {INSTALL}") from None


def cudnn_path() -> str:
    """The wheel is looked up here, since only recent releases of the pathfinder know cuDNN."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(folder, "cudnn/lib/libcudnn.so.9")).exists():
            return str(path)
    try:
        return library_path("cudnn")
    except (ValueError, RuntimeError, OSError):  # Unknown to it, missing, or broken.
        raise DeviceError("cuda: cuDNN is missing. Run: pip install 'parigrad[cudnn]'.") from None
