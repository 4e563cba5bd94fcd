"""Shows a kernel's IR as text, for people to read."""

from collections.abc import Iterator

from parigrad.ir.kernel import Block, Kernel, Memory, Value


def listing(kernel: Kernel) -> str:
    arguments = ", ".join(f"{_memory(x)}: {x.dtype}" for x in kernel.arguments)
    head = f"kernel {kernel.name}({arguments}), programs={kernel.programs}, threads={kernel.threads}"
    return "\n".join([head, *_lines(kernel.body, {}, "  ")])


def _memory(memory: Memory) -> str:
    return f"{'shared' if memory.is_shared else 'arg'}{memory.position}"


def _lines(block: Block, names: dict[Value, str], indent: str) -> Iterator[str]:
    for value in block.items:
        if value.op == "const":  # Its users show it.
            names[value] = str(value.attr)
            continue
        names[value] = name = f"%{value.number}"
        operands = [names[x] for x in value.args]
        if value.op == "loop":
            yield f"{indent}for {name} in range({', '.join(operands)}, {value.attr[0]}):"
        elif value.op == "if":
            yield f"{indent}if {operands[0]}:"
        else:
            is_access = isinstance(value.attr, tuple) and isinstance(value.attr[0], Memory)
            extra = [] if is_access or value.attr is None else [str(value.attr)]
            call = f"{value.op}({', '.join([_memory(value.attr[0]), *operands] if is_access else operands + extra)})"
            lanes = f"x{value.lanes}" if value.lanes > 1 else ""
            yield f"{indent}{name} = {call} : {value.dtype}{lanes}" if value.lanes else indent + call
        if value.op in ("loop", "if"):
            yield from _lines(value.body, names, indent + "  ")
