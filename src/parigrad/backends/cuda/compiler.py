"""CUDA C++ to machine code, through NVRTC. It needs no GPU.

The calls go through ctypes, since the bindings would choose a version of NVRTC themselves.
"""

import functools
from concurrent.futures import Executor, Future
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from typing import Any

from parigrad.backends.cuda import libraries
from parigrad.backends.disk_cache import cached, short_key
from parigrad.core.errors import DeviceError
from parigrad.core.pools import submit_or_run


@functools.cache
def _nvrtc() -> Any:
    return libraries.load("nvrtc")


@functools.cache
def version() -> str:
    major, minor = c_int(), c_int()
    _nvrtc().nvrtcVersion(byref(major), byref(minor))
    libraries.check_version("NVRTC", major.value)
    return f"{major.value}.{minor.value}"


@functools.cache
def identity() -> str:
    """Of NVRTC. Where its file can say, the library is not loaded, which a warm start would need it for alone."""
    path = libraries.in_wheel("nvrtc")
    return version() if path is None else f"{path.name} {path.stat().st_size}"


def _options(architecture: str) -> list[str]:
    architecture += "a" * (architecture == "sm_90")  # With the instructions that later GPUs lack.
    # No contraction: only the IR decides where a multiply and an add round once.
    return [f"--gpu-architecture={architecture}", "--fmad=false", "--std=c++17", "--disable-warnings"]


def binary_key(source: str, architecture: str) -> str:
    """Under which the disk cache holds its cubin."""
    return short_key(f"{version()} {identity()} {_options(architecture)} {source}")


def compile_source(source: str, architecture: str) -> bytes:
    options = [option.encode() for option in _options(architecture)]
    return cached(binary_key(source, architecture), lambda: _compile(source, options))


def start_compiling(source: str, architecture: str, pool: Executor) -> Future[bytes]:
    return submit_or_run(pool, compile_source, source, architecture)


def _product(program: c_void_p, name: str) -> bytes:
    getattr(_nvrtc(), f"nvrtcGet{name}Size")(program, byref(size := c_size_t()))
    getattr(_nvrtc(), f"nvrtcGet{name}")(program, content := create_string_buffer(size.value))
    return content.raw


def _compile(source: str, options: list[bytes]) -> bytes:
    nvrtc, program = _nvrtc(), c_void_p()
    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            log = _product(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"cuda: NVRTC {version()} refused a kernel: {log[:2000]}")
        return _product(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
