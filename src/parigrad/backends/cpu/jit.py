"""Turns LLVM IR into callable addresses."""

import ctypes
import os
from collections.abc import Iterable
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from parigrad.backends.disk_cache import cached, short_key
from parigrad.core.errors import DeviceError
from parigrad.core.heap import trim_heap
from parigrad.core.host import InstructionSet

_LARGE_SOURCE = 1 << 18  # Characters.
_LIBRARIES_IN_AN_ENGINE = 16  # An engine keeps 9 KB for each library that it has ever held, and 160 KB of its own.


def keep_forever(value: object) -> None:
    """Native threads outlive the interpreter's clean-up, so what they use must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    # JITLink lays a module out in one piece, which allows the small code model. It lacks Windows' calling convention.
    placement = {} if "windows" in isa.triple else {"reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(isa.triple).create_target_machine(isa.cpu, isa.features, opt=2, **placement)


def emit_object(machine: llvm.TargetMachine, source: str) -> bytes:
    # The global context would keep every constant for good.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        code: bytes = machine.emit_object(module)
    if len(source) > _LARGE_SOURCE:
        trim_heap()  # Of the megabytes that LLVM freed.
    return code


class Library(NamedTuple):
    """Machine code in memory. Its addresses are good until this is dropped."""

    addresses: list[int]
    nbytes: int
    owners: tuple[object, ...]


class Jit:
    def __init__(self, isa: InstructionSet) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._isa, self.identity = isa, f"{isa} {llvmlite.__version__} {llvm.llvm_version_info}"
        self._machine = target_machine(isa)
        self._engine: llvm.LLJIT = None
        self._linked = 0

    def load(self, source: str, names: Iterable[str]) -> Library:
        return self.link(self.compile(source)[1], names)

    def compile(self, source: str) -> tuple[str, bytes]:
        """The object file's key in the disk cache, and the file."""
        return (key := short_key(self.identity + source)), cached(key, lambda: emit_object(self._machine, source))

    def link(self, code: bytes, names: Iterable[str]) -> Library:
        """It fails, before anything runs, if the code needs a symbol that the process lacks."""
        builder, names = llvm.JITLibraryBuilder().add_object_img(code).add_current_process(), list(names)
        for name in names:
            builder.export_symbol(name)
        if self._linked % _LIBRARIES_IN_AN_ENGINE == 0:
            self._engine = llvm.create_lljit_compiler(target_machine(self._isa), use_jit_link=os.name != "nt")
        self._linked += 1
        try:
            tracker = builder.link(self._engine, f"module{self._linked}")
        except RuntimeError as error:
            raise DeviceError(f"cpu: generated code could not be linked: {error}. Please report this.") from None
        return Library([tracker[name] for name in names], len(code), (self._engine, tracker))
