"""Turns LLVM IR into callable addresses."""

import ctypes
import itertools
import os
from collections.abc import Iterable

import llvmlite
import llvmlite.binding as llvm

from parigrad.backends.cpu.host import InstructionSet
from parigrad.backends.disk_cache import cached
from parigrad.core.errors import DeviceError
from parigrad.core.heap import trim_heap

_LARGE_SOURCE = 1 << 18  # Characters.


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


class Jit:
    def __init__(self, isa: InstructionSet) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._identity = f"{isa} {llvmlite.__version__} {llvm.llvm_version_info}"
        self._machine = target_machine(isa)
        self._engine = llvm.create_lljit_compiler(target_machine(isa), use_jit_link=os.name != "nt")
        self._numbers = itertools.count()
        keep_forever(self._engine)

    def load(self, source: str, names: Iterable[str]) -> list[int]:
        """Linking fails, before anything runs, if the code needs a symbol that the process lacks."""
        code = cached(self._identity + source, lambda: emit_object(self._machine, source))
        library, names = llvm.JITLibraryBuilder().add_object_img(code).add_current_process(), list(names)
        for name in names:
            library.export_symbol(name)
        try:
            loaded = library.link(self._engine, f"module{next(self._numbers)}")
        except RuntimeError as error:
            raise DeviceError(f"cpu: generated code could not be linked: {error}. Please report this.") from None
        keep_forever(loaded)
        return [loaded[name] for name in names]
