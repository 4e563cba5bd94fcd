"""Prints the kernel IR as CUDA C++ that needs no header. Each lane of a vector becomes a variable of its own."""

import itertools
import math
import struct
from collections.abc import Sequence

from parigrad.backends.cuda import wgmma
from parigrad.backends.lane_printer import LanePrinter
from parigrad.core.dtypes import DType, bfloat16, bool_, float32, is_float
from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.ir.kernel import Kernel, Memory, Value

_PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
extern __shared__ __align__(1024) char scratch[];
"""
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "rint": "rint", "fma": "fma", "larger": "fmax"}
_NEED_NO_MEMORY = {*_OPERATORS, "const", "size", "program_id", "thread", "convert", "select", "prefetch"}
_GLOBAL = "__cvta_generic_to_global"
_WORDS = {4: ("u32", [""]), 8: ("uint2", [".x", ".y"]), 16: ("uint4", [".x", ".y", ".z", ".w"])}


def _type(dtype: DType) -> str:
    return "bool" if dtype is bool_ else f"{dtype.kind}{8 * dtype.itemsize}"


def _narrow_name(dtype: DType) -> str:
    return "bf16" if dtype is bfloat16 else "f16"


def _from_bits(bits: str, dtype: DType) -> str:
    if is_float(dtype):
        return f"__uint_as_float({bits})" if dtype is float32 else f"__longlong_as_double({bits})"
    return f"({_type(dtype)})({bits})"


def _to_bits(name: str, dtype: DType) -> str:
    if is_float(dtype):
        return f"__float_as_uint({name})" if dtype is float32 else f"(u64)__double_as_longlong({name})"
    return f"(u{8 * dtype.itemsize}){name}"


def _literal(number: float, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if not is_float(dtype):
        return f"({_type(dtype)}){number % 2**64}ull" if abs(number) >= 2**31 else f"({_type(dtype)})({number})"
    if math.isfinite(number):
        return f"({number!r}{'f' if dtype is float32 else ''})"
    return _from_bits("0x" + struct.pack(">f" if dtype is float32 else ">d", number).hex(), dtype)


def print_kernel(kernel: Kernel, sets: int, has_dependent_launch: bool) -> str:
    """The kernel takes a table: its sizes, then room for `sets` sets of arguments, of which the grid's y picks one.

    If it `has_dependent_launch`, it lets the next do so too, and waits for the earlier ones before it touches memory.
    """
    printer = _CudaPrinter(kernel.streamed)
    if has_dependent_launch:
        printer.assembly("griddepcontrol.launch_dependents", [], [], ordered=True)
    for memory in kernel.arguments:
        name, kind = f"a{memory.position}", _type(memory.storage)
        pointer = f"table.sets[{'blockIdx.y' if sets > 1 else 0}][{memory.position}]"
        printer.line(f"{kind}* {name} = ({kind}*){pointer}; __builtin_assume(__isGlobal({name}));")
    opening = list(itertools.takewhile(lambda item: item.op in _NEED_NO_MEMORY, kernel.body.items))
    printer.items(opening)
    if has_dependent_launch:
        printer.assembly("griddepcontrol.wait", [], [], ordered=True)
    printer.items(kernel.body.items[len(opening) :])
    bounds = f"{kernel.threads}, {kernel.min_blocks_per_sm}" if kernel.min_blocks_per_sm else kernel.threads
    sizes = f"i64 sizes[{len(kernel.sizes)}]; " if kernel.sizes else ""
    return (
        f"{_PRELUDE}struct Table {{ {sizes}void* sets[{sets}][{len(kernel.arguments)}]; }};\n"
        f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}_kernel'
        f"(const __grid_constant__ Table table) {{\n{''.join(printer.lines)}}}\n"
    )


class _CudaPrinter(LanePrinter):
    def __init__(self, streamed: Sequence[Memory]) -> None:
        super().__init__()
        self.streamed = streamed

    def declare(self, kind: str, expression: str | None = None) -> str:
        name = self.new_name()
        self.line(f"{kind} {name}{'' if expression is None else f' = {expression}'};")
        return name

    def pointer(self, memory: Memory, place: str) -> str:
        base = f"({_type(memory.storage)}*)(scratch + {memory.position})" if memory.is_shared else f"a{memory.position}"
        return f"({base} + {place})"

    def shared_address(self, memory: Memory, place: Value) -> str:
        offset = f"{memory.position} + (u32){self.scalar(place)} * {memory.storage.itemsize}"
        return f"(u32)__cvta_generic_to_shared(scratch) + {offset}"

    def lane_by_lane(self, item: Value) -> list[str]:
        operands = zip(*(self.names[arg] for arg in item.args), strict=True) if item.args else [()]
        return [self.declare(_type(item.dtype), self.lane_expression(item, *lane)) for lane in operands]

    def lane_expression(self, item: Value, *names: str) -> str:
        op, dtype = item.op, item.dtype
        if op in _OPERATORS:
            # C++ would promote small unsigned operands to int, whose product can overflow.
            widen = "(u32)" if dtype.kind == "u" and dtype.itemsize < 4 else ""
            return f"{widen}{names[0]} {_OPERATORS[op]} {names[1]}"
        if op in _FUNCTIONS:
            return f"{_FUNCTIONS[op]}{'f' if dtype is float32 else ''}({', '.join(names)})"
        if op == "bitcast":
            return _from_bits(_to_bits(names[0], item.args[0].dtype), dtype)
        if op == "gather":
            return f"*{self.pointer(item.attr[0], names[0])}"
        templates = {
            "program_id": "blockIdx.x",
            "thread": "threadIdx.x",
            "size": f"({_type(dtype)})table.sizes[{item.attr}]",
            "neg": "-{}",
            "select": "{} ? {} : {}",
            "convert": f"({_type(dtype)}){{}}",
            "declare": "{}",
            "get": "{}",
            "warp_shuffle": f"__shfl_xor_sync(~0u, {{}}, {item.attr})",
            "ballot": "__ballot_sync(~0u, {})",
            "count_bits": "__popc({})",
        }
        return templates[op].format(*names)

    def assembly(
        self, instruction: str, results: list[tuple[str, str]], operands: list[str], ordered: bool = False
    ) -> list[str]:
        """`results` are (type, constraint) pairs. `ordered` keeps it in its place among memory accesses."""
        names = [self.declare(kind) for kind, _ in results]
        outputs = ", ".join(f'"={constraint}"({name})' for name, (_, constraint) in zip(names, results, strict=True))
        volatile, clobber = (" volatile", ' : "memory"') if ordered else ("", "")
        self.line(f'asm{volatile}("{instruction};" : {outputs} : {", ".join(operands)}{clobber});')
        return names

    def print_loop(self, item: Value) -> None:
        (step, unroll), name = item.attr, f"i{item.number}_"
        self.names[item] = [name]
        start, stop = map(self.scalar, item.args)
        self.line(f"#pragma unroll {unroll}")
        self.nested(f"for ({_type(item.dtype)} {name} = {start}; {name} < {stop}; {name} += {step})", item)

    def print_const(self, item: Value) -> list[str]:
        return [_literal(item.attr, item.dtype)] * item.lanes

    def print_barrier(self, item: Value) -> None:
        self.line("__syncthreads();")

    def print_increment(self, item: Value) -> None:
        self.line(f"atomicAdd({self.pointer(item.attr[0], self.scalar(item.args[0]))}, 1u);")

    def accesses(self, item: Value, lanes: int) -> tuple[list[tuple[int, str]], int]:
        """The first lane and the address of each access, and the lanes in one: the most that alignment allows."""
        memory, align = item.attr
        size = memory.storage.itemsize
        width = math.gcd(align, lanes, VECTOR_BYTES // size)
        width = width if width * size >= 4 else 1
        return [
            (at, self.pointer(memory, f"{self.scalar(item.args[0])} + {at}")) for at in range(0, lanes, width)
        ], width

    def load_words(self, address: str, size: int, is_streamed: bool) -> list[str]:
        if is_streamed and size == VECTOR_BYTES:
            instruction, operand = "ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]", f'"l"({_GLOBAL}{address})'
            return self.assembly(instruction, [("u32", "r")] * 4, [operand], ordered=True)
        kind, fields = _WORDS[size]
        vector = self.declare(kind, f"*({kind}*){address}")
        return [vector + field for field in fields]

    def print_load(self, item: Value) -> list[str]:
        (accesses, width), dtype, names = self.accesses(item, item.lanes), item.dtype, []
        for _, address in accesses:
            if width == 1:
                names.append(self.declare(_type(dtype), f"*{address}"))
                continue
            words = self.load_words(address, width * dtype.itemsize, item.attr[0] in self.streamed)
            if dtype.itemsize == 8:
                pieces = [f"(u64){high} << 32 | {low}" for low, high in zip(words[::2], words[1::2], strict=True)]
            else:
                pieces = [f"{word} >> {shift}" for word in words for shift in range(0, 32, 8 * dtype.itemsize)]
            names += [self.declare(_type(dtype), _from_bits(piece, dtype)) for piece in pieces]
        return names

    def words(self, value: Value) -> list[str]:
        bits, size = [_to_bits(name, value.dtype) for name in self.names[value]], value.dtype.itemsize
        if size == 8:
            return [f"(u32)({piece} >> {shift})" for piece in bits for shift in (0, 32)]
        runs = [bits[start : start + 4 // size] for start in range(0, len(bits), 4 // size)]
        return [" | ".join(f"(u32){piece} << {8 * size * place}" for place, piece in enumerate(run)) for run in runs]

    def print_store(self, item: Value) -> None:
        value = item.args[1]
        (accesses, width), size = self.accesses(item, value.lanes), value.dtype.itemsize
        for lane, address in accesses:
            if width == 1:
                self.line(f"*{address} = {self.names[value][lane]};")
            else:
                kind, words = _WORDS[width * size][0], self.words(value)[lane * size // 4 : (lane + width) * size // 4]
                self.line(f"*({kind}*){address} = {kind}{{{', '.join(words)}}};")

    def print_pair(self, item: Value) -> list[str]:
        return [self.declare("u32", word) for word in self.words(item.args[0])]

    def print_narrow(self, item: Value) -> list[str]:
        values, names = self.names[item.args[0]], []
        for low, high in zip(values[::2], [*values[1::2], "0.0f"], strict=False):
            instruction = f"cvt.rn.{_narrow_name(item.attr)}x2.f32 %0, %1, %2"
            (word,) = self.assembly(instruction, [("u32", "r")], [f'"f"({high})', f'"f"({low})'])
            names += [f"(u16){word}", f"(u16)({word} >> 16)"]
        return names[: item.lanes]

    def print_widen(self, item: Value) -> list[str]:
        return [self.assembly("cvt.f32.f16 %0, %1", [("f32", "f")], [f'"h"({x})'])[0] for x in self.names[item.args[0]]]

    def approximated(self, name: str, item: Value) -> list[str]:
        instruction = f"{name}.f32 %0, %1"
        return [self.assembly(instruction, [("f32", "f")], [f'"f"({x})'])[0] for x in self.names[item.args[0]]]

    def print_fast_math_exp2(self, item: Value) -> list[str]:
        return self.approximated("ex2.approx.ftz", item)

    def print_fast_math_reciprocal(self, item: Value) -> list[str]:
        return self.approximated("rcp.approx.ftz", item)

    def print_fast_math_sqrt(self, item: Value) -> list[str]:
        return self.approximated("sqrt.approx", item)

    def print_prefetch(self, item: Value) -> None:
        (memory, count), (place, wanted) = item.attr, map(self.scalar, item.args)
        self.line(f"if ({wanted})")
        address = f'"l"({_GLOBAL}{self.pointer(memory, place)})'
        self.assembly(f"cp.async.bulk.prefetch.L2.global [%0], {count * memory.dtype.itemsize}", [], [address], True)

    def constant_apart(self, place: Value) -> tuple[str, int]:
        """An expression and a number whose sum it is. Neighbouring addresses can then share a register."""
        if place.op == "const" and place.attr >= 0:
            return "0", place.attr
        if place.op == "add":
            (left, first), (right, second) = map(self.constant_apart, place.args)
            if first or second:
                return f"({left} + {right})", first + second
        if place.op == "mul" and (factor := place.args[1]).op == "const" and factor.attr > 0:
            rest, number = self.constant_apart(place.args[0])
            if number:
                return f"({rest} * {self.scalar(factor)})", number * factor.attr
        return self.scalar(place), 0

    def print_copy_async(self, item: Value) -> None:
        (into, memory, lanes), (place, source, valid) = item.attr, item.args
        size, (rest, number) = lanes * memory.storage.itemsize, self.constant_apart(source)
        operands = [
            f'"r"({self.shared_address(into, place)})',
            f'"l"({_GLOBAL}({self.pointer(memory, rest)} + {number}))',
            f'"r"({self.scalar(valid)} ? {size} : 0)',
        ]
        self.assembly(
            f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}, %2", [], operands, True
        )

    def print_end_copies(self, item: Value) -> None:
        self.assembly("cp.async.commit_group", [], [], ordered=True)

    def print_await_copies(self, item: Value) -> None:
        self.assembly("cp.async.wait_all" if item.attr is None else f"cp.async.wait_group {item.attr}", [], [], True)

    def print_show_to_tensor_cores(self, item: Value) -> None:
        self.assembly("fence.proxy.async.shared::cta", [], [], ordered=True)

    def in_place(self, text: str, variables: Sequence[Value], constraint: str, operands: Sequence[str] = ()) -> None:
        """Tensor cores write these variables later, so the compiler must not use a copy of one."""
        outputs = ", ".join(f'"{constraint}"({name})' for variable in variables for name in self.names[variable])
        self.line(f'asm volatile("{text}" : {outputs} : {", ".join(operands)} : "memory");')

    def print_wgmma(self, item: Value) -> None:
        def address(memory: Memory, place: Value) -> str:
            return wgmma.address_in_units(f"{memory.position} + (u32){self.scalar(place)} * {memory.dtype.itemsize}")

        product, totals = item.attr, [arg for arg in item.args if arg.op == "declare"]
        right, *left = item.args[: -len(totals)]
        lefts = [address(product.left, *left)] if product.left else [name for x in left for name in self.names[x]]
        text = wgmma.instructions(product, _narrow_name(product.dtype), 4 * len(totals))
        operands = [f'"r"({operand})' for operand in (address(product.right, right), *lefts)]
        self.in_place(text, totals, "+f" if product.adds else "=f", operands)

    def print_await_products(self, item: Value) -> None:
        self.in_place(f"wgmma.wait_group.sync.aligned {item.attr};", item.args, "+f")

    def print_load_tiles(self, item: Value) -> list[str]:
        memory, transposed = item.attr
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4]"
        return self.assembly(
            instruction, [("u32", "r")] * 4, [f'"r"({self.shared_address(memory, item.args[0])})'], True
        )

    def print_mma(self, item: Value) -> list[str]:
        kind = _narrow_name(item.attr)
        instruction = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13}"
        )
        operands = [
            f'"{letter}"({name})' for letter, arg in zip("rrf", item.args, strict=True) for name in self.names[arg]
        ]
        return self.assembly(instruction, [("f32", "f")] * 4, operands, ordered=True)
