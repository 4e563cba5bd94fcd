"""Prints the kernel IR as WGSL. Each lane of a vector becomes a value of its own."""

from collections.abc import Iterator
from typing import NamedTuple

from parigrad.backends.lane_printer import LanePrinter
from parigrad.backends.webgpu import scalars
from parigrad.backends.webgpu.adapters import Abilities
from parigrad.backends.webgpu.functions import needed_functions
from parigrad.backends.webgpu.storage import WgslArray, access_bytes
from parigrad.core.dtypes import DType, int32, uint32
from parigrad.core.errors import DeviceError
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_sized, maximum
from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.ir.kernel import Block, Kernel, Memory, Value

# Binding 0 is a table of words: a zero that the driver cannot see through, then the bytes that each argument skips.
# With run-time sizes there follow the number of programs, the grid's columns, and the kernel's sizes.
TABLE_BYTES = 256  # Its size is a multiple of this.
_SUBGROUP_INPUTS = {
    "size": "subgroup_size",
    "lane": "subgroup_invocation_id",
    "subgroup": "subgroup_id",
    "subgroups": "num_subgroups",
}


class Arguments(NamedTuple):
    """How a kernel's arguments are bound. Those that are the same memory are one array, so that no alias is hidden."""

    arrays: tuple[int, ...]  # For each argument, the number of its array.
    windows: tuple[int, ...]  # For each array, the bindings that it takes.
    skipping: tuple[int, ...]  # The arguments that start some bytes into their array.


def grid(programs: int, abilities: Abilities) -> tuple[int, int]:
    rows = maximum(ceil_div(programs, abilities.grid), 1)
    return (programs + rows - 1) // rows, rows


def _entry(number: int) -> str:
    return f"table[{number // 4}][{number % 4}]"


def _accesses(block: Block) -> Iterator[Value]:
    for item in block.items:
        if item.op in ("load", "gather", "store", "increment"):
            yield item
        elif item.op in ("loop", "if"):
            yield from _accesses(item.body)


def print_kernel(kernel: Kernel, arguments: Arguments, abilities: Abilities) -> str:
    bound = [
        WgslArray(f"array{number}", 0, 1 + sum(arguments.windows[:number]), windows, abilities.binding_bytes)
        for number, windows in enumerate(arguments.windows)
    ]
    arrays = {memory: bound[number] for memory, number in zip(kernel.arguments, arguments.arrays, strict=True)}
    for item in _accesses(kernel.body):
        memory = item.attr[0]
        arrays.setdefault(memory, WgslArray(f"shared{memory.position}", memory.nbytes)).note(item)
    printer = _WgslPrinter(arrays, arguments.skipping)
    printer.items(kernel.body.items)
    body = "".join(printer.lines)
    functions = needed_functions(body, abilities.features)
    first = words = 1 + len(kernel.arguments)
    if is_sized(kernel.programs, *kernel.sizes):
        programs, columns, words = _entry(first), _entry(first + 1), first + 2 + len(kernel.sizes)
        has_spare_programs = is_sized(kernel.programs) or kernel.programs % grid(kernel.programs, abilities)[0]
    else:
        count, _ = grid(kernel.programs, abilities)
        programs, columns, has_spare_programs = f"{kernel.programs}u", f"{count}u", kernel.programs % count
    vectors = round_up(4 * words, TABLE_BYTES) // VECTOR_BYTES
    head = [f"@group(0) @binding(0) var<uniform> table: array<vec4<u32>, {vectors}>;"]
    head += {array.name: array.declarations() for array in arrays.values()}.values()
    head += ["var<private> thread: u32;", "var<private> zero: u32;"]
    inputs = "@builtin(workgroup_id) block: vec3<u32>, @builtin(local_invocation_index) local: u32"
    # Mesa compiles in the value of a uniform on which alone a branch depends, and would then see the zero.
    # It would also compile the kernel again for each size.
    start = ["  thread = local;", "  zero = table[0].x & block.x;", f"  let program = block.x + block.y * {columns};"]
    start += [f"  let size{n} = bitcast<i32>({_entry(first + 2 + n)} | zero);" for n in range(len(kernel.sizes))]
    shared_bytes = sum(array.shared_bytes for array in arrays.values()) + 4 * kernel.threads * ("mailbox" in functions)
    if shared_bytes > abilities.shared_bytes:  # wgpu does not check it, and a real GPU then hangs.
        raise DeviceError(
            f"webgpu: the {kernel.name} kernel needs {shared_bytes} bytes of workgroup memory, and this adapter has "
            f"{abilities.shared_bytes}. Run this op on another device."
        )
    if "mailbox" in functions:
        head.append(f"var<workgroup> mailbox: array<u32, {kernel.threads}>;")
    if "subgroup_threads" in functions:
        head.append("var<private> subgroup_threads: u32;")
        inputs += "".join(f", @builtin({builtin}) {name}: u32" for name, builtin in _SUBGROUP_INPUTS.items())
        # WGSL does not relate `local` to subgroups, so threads take their numbers from their places in those. That
        # leaves no gaps if all are full, or there is only one. Otherwise all warp shuffles go through memory.
        start += [
            f"  let is_dense = (subgroups * size == {kernel.threads}u) | (subgroups == 1u);",
            "  thread = select(local, subgroup * size + lane, is_dense);",
            "  subgroup_threads = select(1u, size, is_dense);",
        ]
    if has_spare_programs:
        start.append(f"  if (program >= {programs}) {{ return; }}")
    entry = f"@compute @workgroup_size({kernel.threads})\nfn {kernel.name}_kernel({inputs}) {{"
    return "\n".join([*head, functions, entry, *start, body + "}\n"])


class _WgslPrinter(LanePrinter):
    def __init__(self, arrays: dict[Memory, WgslArray], skipping: tuple[int, ...]) -> None:
        super().__init__()
        self.arrays, self.skipping = arrays, skipping

    def bind(self, expression: str, keyword: str = "let") -> str:
        name = self.new_name()
        self.line(f"{keyword} {name} = {expression};")
        return name

    def lane_by_lane(self, item: Value) -> list[str]:
        lanes = zip(*(self.names[arg] for arg in item.args), strict=True)
        return [self.bind(scalars.expression(item, names)) for names in lanes]

    def print_loop(self, item: Value) -> None:
        name, (start,), (stop,) = f"counter{item.number}", *(self.names[arg] for arg in item.args)
        self.names[item] = [name]
        assert item.dtype is int32
        self.nested(f"for (var {name} = {start}; {name} < {stop}; {name} += {item.attr[0]})", item)

    def print_const(self, item: Value) -> list[str]:
        return [self.bind(scalars.literal(item.attr, item.dtype))] * item.lanes

    def print_program_id(self, item: Value) -> list[str]:
        return ["i32(program)"]

    def print_size(self, item: Value) -> list[str]:
        return [f"size{item.attr}"]

    def print_thread(self, item: Value) -> list[str]:
        return ["i32(thread)"]

    def print_declare(self, item: Value) -> list[str]:
        return [self.bind(name, "var") for name in self.names[item.args[0]]]

    def print_get(self, item: Value) -> list[str]:
        return [self.bind(name) for name in self.names[item.args[0]]]

    def print_barrier(self, item: Value) -> None:
        self.line("workgroupBarrier();")

    def print_warp_shuffle(self, item: Value) -> list[str]:
        def shuffled(name: str) -> str:
            words = [self.bind(f"warp_shuffle({word}, {item.attr}u)") for word in scalars.to_words(name, item.dtype)]
            return self.bind(scalars.from_words(words, item.dtype))

        return [shuffled(name) for name in self.names[item.args[0]]]

    def print_ballot(self, item: Value) -> list[str]:
        return [self.bind(f"ballot({self.names[item.args[0]][0]})")]

    def print_increment(self, item: Value) -> None:
        self.line(f"atomicAdd(&{self.arrays[item.attr[0]].name}_0[{self.names[item.args[0]][0]}], 1u);")

    def position(self, memory: Memory, place: str) -> str:
        """The number of an element in its array."""
        position = f"bitcast<u32>({place})"
        if not memory.is_shared and memory.position in self.skipping:
            position += f" + {_entry(1 + memory.position)} / {memory.storage.itemsize}u"
        return self.bind(position)

    def elements(self, memory: Memory, place: str, lanes: int, step_bytes: int) -> list[str]:
        array, dtype, first = self.arrays[memory], memory.storage, self.position(memory, place)
        size = dtype.itemsize
        if step_bytes < 4:
            places = [self.bind(f"{first} + {lane}u") for lane in range(lanes)]
            pieces = [[f"{array.word(f'{at} / {4 // size}u')} >> ({at} % {4 // size}u * {8 * size}u)"] for at in places]
        else:
            if step_bytes == VECTOR_BYTES and array.is_vectors:
                vectors = [
                    self.bind(f"{array.name}_get({first} / {16 // size}u + {n}u)") for n in range(lanes * size // 16)
                ]
                words = [f"{vector}.{field}" for vector in vectors for field in "xyzw"]
            else:
                words = [self.bind(array.word(f"{_first_word(first, size)} + {n}u")) for n in range(lanes * size // 4)]
            pieces = [words[n : n + 2] for n in range(0, len(words), 2)]
            if size < 8:
                pieces = [
                    [f"{word} >> {shift}u" if shift else word] for word in words for shift in range(0, 32, 8 * size)
                ]
        return [self.bind(scalars.from_words(piece, dtype)) for piece in pieces]

    def print_load(self, item: Value) -> list[str]:
        return self.elements(item.attr[0], self.names[item.args[0]][0], item.lanes, access_bytes(item))

    def print_gather(self, item: Value) -> list[str]:
        return [self.elements(item.attr[0], place, 1, access_bytes(item))[0] for place in self.names[item.args[0]]]

    def print_store(self, item: Value) -> None:
        memory, value = item.attr[0], item.args[1]
        array, size, first = (
            self.arrays[memory],
            value.dtype.itemsize,
            self.position(memory, self.names[item.args[0]][0]),
        )
        if access_bytes(item) < 4:
            for lane, name in enumerate(self.names[value]):
                at = self.bind(f"{first} + {lane}u")
                shift, bits = self.bind(f"{at} % {4 // size}u * {8 * size}u"), scalars.to_words(name, value.dtype)[0]
                self.line(
                    f"{array.name}_merge({at} / {4 // size}u, {bits} << {shift}, {(1 << 8 * size) - 1}u << {shift});"
                )
            return
        words = _packed(self.names[value], value.dtype)
        if array.is_vectors:
            for n in range(len(words) // 4):
                vector = f"vec4<u32>({', '.join(words[4 * n : 4 * n + 4])})"
                self.line(f"{array.name}_put({first} / {16 // size}u + {n}u, {vector});")
        else:
            for n, word in enumerate(words):
                self.line(f"{array.name}_put({_first_word(first, size)} + {n}u, {word});")


def _first_word(position: str, size: int) -> str:
    return position if size == 4 else f"{position} * 2u" if size == 8 else f"{position} / {4 // size}u"


def _packed(names: list[str], dtype: DType) -> list[str]:
    words, size = [word for name in names for word in scalars.to_words(name, dtype)], dtype.itemsize
    if size >= uint32.itemsize:
        return words
    runs = [words[start : start + 4 // size] for start in range(0, len(words), 4 // size)]
    return [
        " | ".join(f"(({word} & {(1 << 8 * size) - 1}u) << {8 * size * n}u)" for n, word in enumerate(run))
        for run in runs
    ]
