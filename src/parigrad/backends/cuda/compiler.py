"""CUDA C++ to machine code, through NVRTC. It needs no GPU."""

import functools
from concurrent.futures import Executor, Future

from cuda.bindings import nvrtc

from parigrad.backends.cuda.libraries import library_path
from parigrad.backends.disk_cache import cached
from parigrad.core.errors import DeviceError
from parigrad.core.pools import submit_or_run


@functools.cache
def version() -> str:
    library_path("nvrtc")
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def compile_source(source: str, architecture: str) -> bytes:
    architecture += "a" * (architecture == "sm_90")  # With the instructions that later GPUs lack.
    # No contraction: only the IR decides where a multiply and an add round once.
    options = [f"--gpu-architecture={architecture}", "--fmad=false", "--std=c++17", "--disable-warnings"]
    return cached(f"{version()} {options} {source}", lambda: _compile(source, [option.encode() for option in options]))


def start_compiling(source: str, architecture: str, pool: Executor) -> Future[bytes]:
    return submit_or_run(pool, compile_source, source, architecture)


def _compile(source: str, options: list[bytes]) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"cuda: NVRTC {version()} refused a kernel: {log.decode(errors='replace')[:2000]}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
