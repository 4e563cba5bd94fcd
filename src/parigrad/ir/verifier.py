"""Checks a kernel's IR against the table of its ops. A printer would turn a breach into wrong code, or a crash."""

from parigrad.core.dtypes import is_complex, widened
from parigrad.ir.instructions import INSTRUCTIONS
from parigrad.ir.kernel import Block, Kernel, Memory, Value


class MalformedKernelError(AssertionError):
    """A bug in a template."""


def verify_kernel(kernel: Kernel, on_gpu: bool) -> None:
    if kernel.programs < 1 or kernel.threads < 1 or (kernel.threads > 1 and not on_gpu):
        raise MalformedKernelError(f"{kernel.name}: it has {kernel.programs} programs of {kernel.threads} threads.")
    _verify_block(kernel, kernel.body, set(), "gpu" if on_gpu else "cpu")


def _verify_block(kernel: Kernel, block: Block, visible: set[Value], family: str) -> None:
    for value in block.items:
        if (fault := _fault(kernel, value, visible, family)) is not None:
            types = ", ".join(f"{x.dtype}x{x.lanes}" for x in value.args)
            raise MalformedKernelError(f"{kernel.name}: %{value.number} = {value.op}({types}) {fault}.")
        visible.add(value)
        if value.op in ("loop", "if"):
            _verify_block(kernel, value.body, visible, family)
            visible.remove(value)  # A loop's counter ends with it.
    visible.difference_update(block.items)


def _fault(kernel: Kernel, value: Value, visible: set[Value], family: str) -> str | None:
    if (instruction := INSTRUCTIONS.get(value.op)) is None or instruction.only_on not in (None, family):
        return f"is no op of a {family} kernel"
    if not visible.issuperset(value.args):
        return "uses a value that is not made before it, in its block or one around that"
    if instruction.arity not in (None, len(value.args)) or not instruction.is_typed(value, *value.args):
        return f"cannot give {value.dtype}x{value.lanes} from these operands"
    if widened(value.dtype) is not value.dtype or is_complex(value.dtype):
        return f"is {value.dtype}, which values hold only as bits or parts"
    for memory in value.attr if isinstance(value.attr, tuple) else (value.attr,):
        if isinstance(memory, Memory) and not _owns(kernel, memory):
            return "uses memory that the kernel has not declared"
    return None


def _owns(kernel: Kernel, memory: Memory) -> bool:
    if memory.is_shared:
        return memory.position + memory.nbytes <= kernel.shared_memory_bytes
    return memory.position < len(kernel.arguments)
