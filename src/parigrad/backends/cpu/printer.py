"""Prints the kernel IR as LLVM IR, already in SSA form so that no optimisation pass is needed."""

import struct

from parigrad.core.dtypes import DType, bool_, float32, is_float
from parigrad.ir.kernel import Block, Kernel, Memory, Value

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_SIGNED_OPS = {"add": "add nsw", "sub": "sub nsw", "mul": "mul nsw", "div": "sdiv", "rem": "srem", "shr": "ashr"}
_UNSIGNED_OPS = {"div": "udiv", "rem": "urem", "shr": "lshr"}
_BINARY = ("add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr")
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "rint": "rint", "fma": "fma"}
_DOT_PAIRS = {  # By the result's item size and lanes.
    (2, 16): "x86.avx2.pmadd.ub.sw",
    (4, 8): "x86.avx2.pmadd.wd",
    (2, 32): "x86.avx512.pmaddubs.w.512",
    (4, 16): "x86.avx512.pmaddw.d.512",
}
_AMX = {
    "amx_configure": "ldtilecfg",
    "amx_release": "tilerelease",
    "amx_zero": "tilezero",
    "amx_load": "tileloadd64",
    "amx_stream": "tileloaddt164",
    "amx_store": "tilestored64",
    "amx_dot": "tdpbf16ps",
}


def _scalar_type(dtype: DType) -> str:
    if is_float(dtype):
        return "float" if dtype is float32 else "double"
    return "i1" if dtype is bool_ else f"i{8 * dtype.itemsize}"


def _type(dtype: DType, lanes: int) -> str:
    return _scalar_type(dtype) if lanes == 1 else f"<{lanes} x {_scalar_type(dtype)}>"


def _suffix(dtype: DType, lanes: int) -> str:
    return ("" if lanes == 1 else f"v{lanes}") + f"{'f' if is_float(dtype) else 'i'}{8 * dtype.itemsize}"


def _literal(number: float, dtype: DType) -> str:
    if is_float(dtype):
        return "0x" + struct.pack(">d", number).hex()
    if dtype is bool_:
        return "true" if number else "false"
    bits = 8 * dtype.itemsize
    return str(number - (1 << bits) if number >= 1 << (bits - 1) else number)


def _conversion(source: DType, target: DType) -> str:
    signed = source.kind == "i"
    if is_float(source):
        if is_float(target):
            return "fpext" if target.itemsize > source.itemsize else "fptrunc"
        return "fptosi" if target.kind == "i" else "fptoui"
    if is_float(target):
        return "sitofp" if signed else "uitofp"
    if source is bool_ or target.itemsize > source.itemsize:
        return "sext" if signed else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"


def print_module(kernels: dict[str, Kernel], vector_bits: int) -> str:
    """Each kernel becomes `void name(ptr arguments, i64 task, ptr scratch)`. Its sizes follow its arguments."""
    declarations: dict[str, None] = {}
    functions = [_Function(name, kernel, declarations).text() for name, kernel in kernels.items()]
    attributes = f'"prefer-vector-width"="{vector_bits}" "min-legal-vector-width"="{vector_bits}"'
    return "\n".join([*functions, *declarations, f"attributes #0 = {{ nounwind {attributes} }}", ""])


class _Function:
    def __init__(self, name: str, kernel: Kernel, declarations: dict[str, None]) -> None:
        self.declarations = declarations
        self.lines = [f"define void @{name}(ptr noalias %arguments, i64 %task, ptr noalias %scratch) #0 {{", "entry:"]
        self.label = "entry"
        self.names: dict[Value, str] = {}  # For a variable, its present value.
        self.count, self.argument_count = 0, len(kernel.arguments)
        self.pointers = {
            memory: self.assign(
                f"load ptr, ptr {self.assign(f'getelementptr ptr, ptr %arguments, i64 {memory.position}')}"
            )
            for memory in kernel.arguments
        }
        self.block(kernel.body)

    def text(self) -> str:
        return "\n".join([*self.lines, "ret void", "}"])

    def fresh(self) -> str:
        self.count += 1
        return f"%v{self.count}"

    def assign(self, expression: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {expression}")
        return name

    def typed(self, value: Value) -> str:
        return f"{_type(value.dtype, value.lanes)} {self.names[value]}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def block(self, block: Block) -> None:
        for item in block.items:
            if item.op in ("loop", "if"):
                self.nested(item)
            elif item.op == "set":
                self.names[item.args[0]] = self.names[item.args[1]]
            elif item.op == "store":
                memory = item.attr[0]
                pointer = self.address(memory, item.args[0])
                self.lines.append(f"store {self.typed(item.args[1])}, ptr {pointer}, align {memory.storage.itemsize}")
            elif item.op == "masked_store":
                self.masked_store(item)
            elif item.op == "prefetch":
                self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
                pointer = self.address(item.attr, item.args[0])
                self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")
            elif item.op in _AMX:
                self.amx(item)
            else:
                self.names[item] = self.expression(item)

    def nested(self, item: Value) -> None:
        body, end = f"body{item.number}", f"end{item.number}"
        before, entered_from = {variable: self.names[variable] for variable in item.body.assigned}, self.label
        is_loop = item.op == "loop"
        if item.body.guarded:
            enter = self.names[item.args[0]]
            if is_loop:
                enter = self.assign(f"icmp slt {self.typed(item.args[0])}, {self.names[item.args[1]]}")
            self.lines.append(f"br i1 {enter}, label %{body}, label %{end}")
        else:
            self.lines.append(f"br label %{body}")
        self.start(body)
        if is_loop:
            top, initial = len(self.lines), {item: self.names[item.args[0]], **before}
            carried = {variable: self.fresh() for variable in initial}
            self.names |= carried
            self.block(item.body)
            self.names[item] = self.assign(f"add nsw {self.typed(item)}, {item.attr[0]}")
            again = self.assign(f"icmp slt {self.typed(item)}, {self.names[item.args[1]]}")
            self.lines.append(f"br i1 {again}, label %{body}, label %{end}")
            self.lines[top:top] = [f"{carried[v]} = {self.merged(v, initial[v], entered_from)}" for v in initial]
        else:
            self.block(item.body)
            self.lines.append(f"br label %{end}")
        merges = {variable: self.merged(variable, old, entered_from) for variable, old in before.items()}
        self.start(end)
        if item.body.guarded:
            self.names |= {variable: self.assign(phi) for variable, phi in merges.items()}

    def merged(self, variable: Value, old: str, old_label: str) -> str:
        kind = _type(variable.dtype, variable.lanes)
        return f"phi {kind} [{old}, %{old_label}], [{self.names[variable]}, %{self.label}]"

    def address(self, memory: Memory, place: Value) -> str:
        start = memory.position if memory.start is None else self.names[memory.start]
        base = (
            self.assign(f"getelementptr i8, ptr %scratch, i64 {start}") if memory.is_shared else self.pointers[memory]
        )
        element = _scalar_type(memory.storage)
        # A constant goes last and apart, where it becomes the displacement of the access.
        offset = 0
        while place.op == "add" and place.lanes == 1 and place.args[1].op == "const":
            place, offset = place.args[0], offset + place.args[1].attr
        pointer = self.assign(f"getelementptr {element}, ptr {base}, {self.typed(place)}")
        return self.assign(f"getelementptr {element}, ptr {pointer}, i64 {offset}") if offset else pointer

    def expression(self, item: Value) -> str:
        op, args, dtype, lanes = item.op, item.args, item.dtype, item.lanes
        result = _type(dtype, lanes)
        if op == "const":
            literal = _literal(item.attr, dtype)
            return literal if lanes == 1 else f"splat ({_scalar_type(dtype)} {literal})"
        if op == "program_id":
            return "%task"
        if op == "size":
            place = self.assign(f"getelementptr i64, ptr %arguments, i64 {self.argument_count + item.attr}")
            return self.assign(f"load i64, ptr {place}")
        if op in ("declare", "get"):
            return self.names[args[0]]
        if op in _BINARY:
            table = _FLOAT_OPS if is_float(dtype) else _SIGNED_OPS if dtype.kind == "i" else _UNSIGNED_OPS
            return self.assign(f"{table.get(op, op)} {self.typed(args[0])}, {self.names[args[1]]}")
        if op in _FLOAT_TESTS:
            kind = args[0].dtype.kind
            sign = "" if op in ("eq", "ne") else "s" if kind == "i" else "u"
            test = f"fcmp {_FLOAT_TESTS[op]}" if kind == "f" else f"icmp {sign}{op}"
            return self.assign(f"{test} {self.typed(args[0])}, {self.names[args[1]]}")
        if op == "neg":
            operand = self.names[args[0]]
            return self.assign(
                f"fneg {result} {operand}" if is_float(dtype) else f"sub {result} zeroinitializer, {operand}"
            )
        if op in _INTRINSICS:
            names = [self.names[arg] for arg in args]
            return self.call(result, f"{_INTRINSICS[op]}.{_suffix(dtype, lanes)}", result, *names)
        if op == "widen":
            halves = "half" if lanes == 1 else f"<{lanes} x half>"
            return self.assign(
                f"fpext {halves} {self.assign(f'bitcast {self.typed(args[0])} to {halves}')} to {result}"
            )
        if op == "select":
            return self.assign(f"select {', '.join(map(self.typed, args))}")
        if op in ("convert", "bitcast"):
            how = op if op == "bitcast" else _conversion(args[0].dtype, dtype)
            return self.assign(f"{how} {self.typed(args[0])} to {result}")
        if op == "dot_pairs":
            vectors = _type(args[0].dtype, args[0].lanes)
            return self.call(result, _DOT_PAIRS[dtype.itemsize, lanes], vectors, *(self.names[arg] for arg in args))
        if op == "dot_bfloat16":
            return self.dot_bfloat16(item)
        if op == "load":
            return self.assign(f"load {result}, ptr {self.address(item.attr[0], args[0])}, align {dtype.itemsize}")
        if op == "masked_load":
            return self.masked_load(item)
        return {"gather": self.gather, "pack": self.pack, "shuffle": self.shuffle, "dot_bytes": self.dots}[op](item)

    def call(self, result: str, intrinsic: str, kind: str, *names: str) -> str:
        """Calls an intrinsic whose operands are all of one `kind`."""
        self.declarations[f"declare {result} @llvm.{intrinsic}({', '.join([kind] * len(names))})"] = None
        return self.assign(f"call {result} @llvm.{intrinsic}({', '.join(f'{kind} {name}' for name in names)})")

    def masked_load(self, item: Value) -> str:
        (place, mask), kind = item.args, _type(item.dtype, item.lanes)
        function = f"{kind} @llvm.masked.load.{_suffix(item.dtype, item.lanes)}.p0"
        self.declarations[f"declare {function}(ptr, i32, {_type(bool_, mask.lanes)}, {kind})"] = None
        operands = f"ptr {self.address(item.attr[0], place)}, i32 {item.dtype.itemsize}, {self.typed(mask)}"
        return self.assign(f"call {function}({operands}, {kind} zeroinitializer)")

    def masked_store(self, item: Value) -> None:
        place, value, mask = item.args
        function, kind = (
            f"void @llvm.masked.store.{_suffix(value.dtype, value.lanes)}.p0",
            _type(value.dtype, value.lanes),
        )
        self.declarations[f"declare {function}({kind}, ptr, i32, {_type(bool_, mask.lanes)})"] = None
        operands = f"ptr {self.address(item.attr[0], place)}, i32 {value.dtype.itemsize}, {self.typed(mask)}"
        self.lines.append(f"call {function}({self.typed(value)}, {operands})")

    def dots(self, item: Value) -> str:
        (left, right), kind = (self.names[arg] for arg in item.args), "<32 x i8>"
        if item.args[0].dtype.kind == "i":  # The instruction's first operand is unsigned, so its signs move over.
            left, right = (self.call(kind, "x86.avx2.psign.b", kind, name, left) for name in (left, right))
        pairs = self.call("<16 x i16>", "x86.avx2.pmadd.ub.sw", kind, left, right)
        return self.call("<8 x i32>", "x86.avx2.pmadd.wd", "<16 x i16>", pairs, "splat (i16 1)")

    def dot_bfloat16(self, item: Value) -> str:
        function, kind = "<16 x float> @llvm.x86.avx512bf16.dpbf16ps.512", "<32 x bfloat>"
        self.declarations[f"declare {function}(<16 x float>, {kind}, {kind})"] = None
        left, right = (self.assign(f"bitcast {self.typed(arg)} to {kind}") for arg in item.args[:2])
        return self.assign(f"call {function}({self.typed(item.args[2])}, {kind} {left}, {kind} {right})")

    def amx(self, item: Value) -> None:
        """The intrinsics take the numbers of tiles, then any address, then any stride."""
        operands = [f"ptr {self.address(x, item.args[0])}" if isinstance(x, Memory) else f"i8 {x}" for x in item.attr]
        operands += map(self.typed, item.args[1:])
        function = f"void @llvm.x86.{_AMX[item.op]}"
        self.declarations[f"declare {function}({', '.join(operand.split()[0] for operand in operands)})"] = None
        self.lines.append(f"call {function}({', '.join(operands)})")

    def vector(self, scalars: list[str], dtype: DType) -> str:
        name = "poison"
        for lane, scalar in enumerate(scalars):
            name = self.assign(f"insertelement <{len(scalars)} x {_scalar_type(dtype)}> {name}, {scalar}, i32 {lane}")
        return name

    def pack(self, item: Value) -> str:
        scalars = [self.typed(arg) for arg in item.args]
        return (
            f"<{', '.join(scalars)}>"
            if all(arg.op == "const" for arg in item.args)
            else self.vector(scalars, item.dtype)
        )

    def gather(self, item: Value) -> str:
        # Scalar loads: hardware gathers are no faster on most processors, and far slower under some microcode.
        memory, element, scalars = item.attr[0], _scalar_type(item.dtype), []
        for lane in range(item.lanes):
            place = self.assign(f"extractelement {self.typed(item.args[0])}, i32 {lane}")
            pointer = self.assign(f"getelementptr {element}, ptr {self.pointers[memory]}, i64 {place}")
            scalars.append(f"{element} {self.assign(f'load {element}, ptr {pointer}')}")
        return self.vector(scalars, item.dtype)

    def shuffle(self, item: Value) -> str:
        width = item.args[0].lanes
        kind = f"<{width} x {_scalar_type(item.dtype)}>"
        sources = [self.names[arg] if width > 1 else self.vector([self.typed(arg)], item.dtype) for arg in item.args]
        if item.lanes == 1:
            source, lane = divmod(item.attr[0], width)
            return self.assign(f"extractelement {kind} {sources[source]}, i32 {lane}")
        picks = f"<{item.lanes} x i32> <{', '.join(f'i32 {pick}' for pick in item.attr)}>"
        return self.assign(f"shufflevector {kind} {sources[0]}, {kind} {[*sources, 'poison'][1]}, {picks}")
