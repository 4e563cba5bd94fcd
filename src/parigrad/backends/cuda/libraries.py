"""Finds NVIDIA's libraries, for CUDA 12 or 13, in their wheels or in an installed toolkit."""

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import Any

from parigrad.backends.cuda import system
from parigrad.core.errors import DeviceError

_MAJORS = 13, 12
_OWN_MAJORS = {"cudnn": 9, "nccl": 2}  # Their files have the same names for either CUDA.


def _usable_majors() -> list[int]:
    """Newest first. With no driver, NVRTC can still compile."""
    newest = system.cuda_version() // 1000
    return [major for major in _MAJORS if major <= newest] or [*_MAJORS]


def how_to_install(extra: str = "cuda") -> str:
    extra += "12" * (_usable_majors()[0] == 12)
    return f"Run: pip install 'parigrad[{extra}]' (in a checkout: pip install '.[{extra}]')."


def why_too_new(name: str, major: int, extra: str = "cuda") -> str | None:
    if 0 < (newest := system.cuda_version() // 1000) < major:
        return f"{name} is for CUDA {major}, and the NVIDIA driver supports only {newest}. {how_to_install(extra)}"
    return None


def check_version(name: str, major: int, extra: str = "cuda") -> None:
    if why := why_too_new(name, major, extra):
        raise DeviceError(f"cuda: {why}")


def in_wheel(name: str, major: int | None = None) -> Path | None:
    """The pathfinder would take the newest, which the driver may not support, or whichever PyTorch has loaded."""
    wheels = importlib.util.find_spec("nvidia")
    for version in [_OWN_MAJORS[name]] if name in _OWN_MAJORS else [major] if major else _usable_majors():
        for folder in (wheels and wheels.submodule_search_locations) or ():
            for path in Path(folder).glob(f"*/lib/lib{name}.so.{version}"):
                return path
    return None


def has_cudnn() -> bool:
    """Whether it is installed. The pathfinder's own search is too slow for programs that have no convolution."""
    wheels, major = importlib.util.find_spec("nvidia"), _OWN_MAJORS["cudnn"]
    roots = [Path(folder, "cudnn") for folder in (wheels and wheels.submodule_search_locations) or ()]
    roots += [Path(os.environ[name]) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH") if name in os.environ]
    names = f"libcudnn.so.{major}", f"cudnn64_{major}.dll"
    folders = "lib", "lib64", "bin", "Library/bin"
    if in_wheel("cudnn") or any((root / x / name).exists() for root in roots for x in folders for name in names):
        return True
    try:
        ctypes.CDLL(names[os.name == "nt"])  # A small library, which opens the large ones only when it is used.
    except OSError:
        return False
    return True


def load(name: str, major: int | None = None, extra: str = "cuda") -> Any:
    """For the CUDA of this `major` if it is there, and by default for the newest that the driver supports."""
    try:
        if (path := in_wheel(name, major)) is None:
            from cuda.pathfinder import load_nvidia_dynamic_lib  # It takes longer to import than a library to load.

            return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
        for part in path.parent.glob(f"lib{name}-builtins.so.*"):  # NVRTC opens it by name, and may not look here.
            ctypes.CDLL(str(part))
        return ctypes.CDLL(str(path))
    except (ValueError, RuntimeError, OSError):  # Unknown to the pathfinder, missing, or broken.
        raise DeviceError(f"cuda: NVIDIA's {name} library is missing or broken. {how_to_install(extra)}") from None
