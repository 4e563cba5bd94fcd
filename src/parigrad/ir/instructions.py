"""The table of the kernel IR's ops: what each does, where it exists, and the types that it takes.

Signed arithmetic must not overflow, a float must fit the integer that it is converted to, and a shift must be less than
the width. Those depend on values, so the verifier cannot see them.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from parigrad.core.dtypes import DType, bool_, float32, int16, int32, is_float, uint16, uint32
from parigrad.ir.kernel import Memory, Value

Rule: TypeAlias = Callable[..., bool]


class Instruction(NamedTuple):
    meaning: str
    arity: int | None  # `None` for any number.
    is_typed: Rule  # `is_typed(value, *args)`
    only_on: Literal["cpu", "gpu"] | None = None


def _alike(first: Value, *others: Value) -> bool:
    return all(x.dtype is first.dtype and x.lanes == first.lanes for x in others)


def _is(x: Value, dtype: DType, lanes: int = 1) -> bool:
    return x.dtype is dtype and x.lanes == lanes


def _is_place(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.lanes == 1


def _floats(value: Value, *args: Value) -> bool:
    return is_float(value.dtype) and _alike(value, *args)


def _float32s(value: Value, *args: Value) -> bool:
    return value.dtype is float32 and _alike(value, *args)


def _bits(value: Value, *args: Value) -> bool:
    return not is_float(value.dtype) and _alike(value, *args)


def _compares(value: Value, a: Value, b: Value) -> bool:
    return _alike(a, b) and _is(value, bool_, a.lanes)


def _nbytes(x: Value) -> int:
    return x.lanes * x.dtype.itemsize


def _shuffles(value: Value, *args: Value) -> bool:
    is_picked = len(value.attr) == value.lanes and all(0 <= lane < len(args) * args[0].lanes for lane in value.attr)
    return is_picked and _alike(*args) and value.dtype is args[0].dtype


def _dots(value: Value, a: Value, b: Value) -> bool:
    return value.dtype in (int16, int32) and _nbytes(value) == _nbytes(a) == _nbytes(b)


def _holds(memory: Memory, x: Value) -> bool:
    return x.dtype is memory.storage


def _masks(access: Value, at: Value, mask: Value, x: Value) -> bool:
    return _is_place(at) and _is(mask, bool_, x.lanes) and _holds(access.attr[0], x)


def _at_place(value: Value, *args: Value) -> bool:
    return all(map(_is_place, args))


def _always(value: Value, *args: Value) -> bool:
    return True


def _on_gpu(meaning: str, arity: int | None, is_typed: Rule = _always) -> Instruction:
    return Instruction(meaning, arity, is_typed, "gpu")


INSTRUCTIONS = {
    "const": Instruction("`attr` in every lane", 0, _always),
    "program_id": Instruction("the number of the program, which on a GPU is a thread block", 0, _is_place),
    "size": Instruction("the kernel's run-time size with the number `attr`", 0, _is_place),
    "add": Instruction("a + b", 2, _alike),
    "sub": Instruction("a - b", 2, _alike),
    "mul": Instruction("a * b", 2, _alike),
    "div": Instruction("a / b, truncated for integers", 2, _alike),
    "rem": Instruction("the remainder of a truncated division", 2, _alike),
    "neg": Instruction("-a", 1, _alike),
    "abs": Instruction("|a|", 1, _floats),
    "sqrt": Instruction("the square root, correctly rounded", 1, _floats),
    "floor": Instruction("a, rounded down", 1, _floats),
    "rint": Instruction("a, rounded to the nearest whole number and ties to even", 1, _floats),
    "fma": Instruction("a * b + c, rounded once if the builder has `fused_products`", 3, _floats),
    "and": Instruction("a & b", 2, _bits),
    "or": Instruction("a | b", 2, _bits),
    "xor": Instruction("a ^ b", 2, _bits),
    "shl": Instruction("a << b", 2, _bits),
    "shr": Instruction("a >> b, which keeps the sign of a signed integer", 2, _bits),
    "lt": Instruction("a < b", 2, _compares),
    "le": Instruction("a <= b", 2, _compares),
    "eq": Instruction("a == b", 2, _compares),
    "ne": Instruction("a != b", 2, _compares),
    "select": Instruction("b where a, else c", 3, lambda x, a, b, c: _is(a, bool_, x.lanes) and _alike(x, b, c)),
    "convert": Instruction("the same number in another dtype", 1, lambda x, a: x.lanes == a.lanes),
    "bitcast": Instruction("the same bits; with AVX2, in lanes of any size", 1, lambda x, a: _nbytes(x) == _nbytes(a)),
    "narrow": Instruction("float32 as the bits of the half float `attr`", 1, lambda x, a: _is(x, uint16, a.lanes)),
    "widen": Instruction("the bits of a float16 as float32", 1, lambda x, a: _is(x, float32, a.lanes)),
    "pack": Instruction(
        "scalars as a vector", None, lambda x, *args: len(args) == x.lanes and all(_is(a, x.dtype) for a in args)
    ),
    "shuffle": Instruction("the lanes `attr` of one vector, or of two end to end", None, _shuffles),
    # The `attr` of an access is its memory, and the number of elements to which its place is aligned.
    "load": Instruction("consecutive elements", 1, lambda x, at: _is_place(at) and _holds(x.attr[0], x)),
    "gather": Instruction("an element for each lane", 1, lambda x, at: at.lanes == x.lanes and _holds(x.attr[0], x)),
    "store": Instruction("to consecutive elements", 2, lambda x, at, value: _is_place(at) and _holds(x.attr[0], value)),
    "masked_load": Instruction("a load of the lanes where b, and zeros", 2, lambda x, a, b: _masks(x, a, b, x), "cpu"),
    "masked_store": Instruction("a store of the lanes where c", 3, lambda x, a, b, c: _masks(x, a, c, b), "cpu"),
    "prefetch": Instruction("a hint to fetch memory; on a GPU, if b", None, lambda x, at, *wanted: _is_place(at)),
    "declare": Instruction("a variable, with its first value", 1, _alike),
    "get": Instruction("a variable's value", 1, lambda x, variable: variable.op == "declare" and _alike(x, variable)),
    "set": Instruction("assigns to a variable", 2, lambda x, a, b: a.op == "declare" and _alike(a, b)),
    "loop": Instruction("runs its body from a up to b, as its own counter", 2, _alike),
    "if": Instruction("runs its body if a", 1, lambda x, a: _is(a, bool_)),
    # With AVX2. Of two vectors of bytes, the second is signed and holds no -128, and no sum of two may pass int16.
    "dot_bytes": Instruction("sums the products of 32 bytes in fours", 2, _dots, "cpu"),
    "dot_pairs": Instruction("sums products in twos: of bytes, the first unsigned, or of int16", 2, _dots, "cpu"),
    # AVX-512 BF16 and AMX, which take subnormals as zero. A word holds two bfloat16. ir/cpu/amx.py wraps the tiles.
    "dot_bfloat16": Instruction(
        "c, plus the product of the high halves of a and b, plus that of the low",
        3,
        lambda x, a, b, c: _is(a, uint32, 16) and _alike(a, b) and _is(c, float32, 16) and _alike(x, c),
        "cpu",
    ),
    "amx_configure": Instruction("ldtilecfg: shapes the tiles as the memory `attr` says", 1, _at_place, "cpu"),
    "amx_release": Instruction("gives the tiles up, so that the system need not save them", 0, _always, "cpu"),
    "amx_zero": Instruction("clears the tile `attr`", 0, _always, "cpu"),
    "amx_load": Instruction("a tile, from rows that start at a and are b bytes apart", 2, _at_place, "cpu"),
    "amx_stream": Instruction("the same load, of rows that should not stay in the level-1 cache", 2, _at_place, "cpu"),
    "amx_store": Instruction("a tile, to such rows", 2, _at_place, "cpu"),
    "amx_dot": Instruction("tdpbf16ps: adds to the first tile of `attr` the product of the others", 0, _always, "cpu"),
    "thread": _on_gpu("the number of the thread in its block", 0, _is_place),
    "barrier": _on_gpu("waits for all threads of the block", 0),
    "warp_shuffle": _on_gpu("a, from the thread of the warp whose number differs in the bits `attr`", 1, _alike),
    "ballot": _on_gpu("a bit for each thread of the warp", 1, lambda x, a: _is(x, uint32) and _is(a, bool_)),
    "count_bits": _on_gpu("the population count", 1, lambda x, a: _is(x, int32) and _is(a, uint32)),
    "increment": _on_gpu("atomically adds 1 to a uint32 in shared memory", 1, lambda x, at: _is_place(at)),
    "larger": _on_gpu("a maximum that may drop a NaN", 2, _floats),
    "fast_math_exp2": _on_gpu("2 ** a to 2 ULP, with no subnormals", 1, _float32s),
    "fast_math_reciprocal": _on_gpu("roughly 1 / a", 1, _float32s),
    "fast_math_sqrt": _on_gpu("roughly the square root", 1, _float32s),
    # Tensor cores and asynchronous copies, which ir/gpu/tiles.py and warpgroups.py wrap.
    "pair": _on_gpu("halves in twos, as words", 1, lambda x, a: x.dtype is uint32 and _is(a, uint16, 2 * x.lanes)),
    "copy_async": _on_gpu(
        "cp.async: to shared memory at a, from b, or zeros unless c",
        3,
        lambda x, to, source, is_valid: _is_place(to) and _is_place(source) and _is(is_valid, bool_),
    ),
    "end_copies": _on_gpu("commits the group of copies that have started", 0),
    "await_copies": _on_gpu("waits until only `attr` groups of copies are pending", 0),
    "load_tiles": _on_gpu("ldmatrix: four 8x8 tiles", 1, lambda x, at: _is_place(at) and _is(x, uint32, 4)),
    "mma": _on_gpu(
        "mma.m16n8k16: a warp's a @ b + c, on tensor cores",
        3,
        lambda x, a, b, c: _is(a, uint32, 4) and _is(b, uint32, 2) and _is(c, float32, 4) and _alike(x, c),
    ),
    "show_to_tensor_cores": _on_gpu("a proxy fence, after which wgmma sees what was stored in shared memory", 0),
    "wgmma": _on_gpu("starts a warpgroup's product, into variables", None, lambda x, *args: args[-1].op == "declare"),
    "await_products": _on_gpu(
        "waits until only `attr` products are pending", None, lambda x, *args: all(a.op == "declare" for a in args)
    ),
}
