"""One lane of each pure IR op, in WGSL.

Integers of 8 and 16 bits live in 32, and 64-bit values in a `wide`; float64 is only ever moved. Drivers may regroup
float arithmetic and assume that no NaN occurs, so results are `sealed` from them, and NaN is tested by its bits.
"""

import math
import struct

from parigrad.core.dtypes import DType, bool_, float32
from parigrad.ir.kernel import Value

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_TESTS = ("lt", "le", "eq", "ne")
_FLOAT_FORMS = {
    "add": "sealed({} + {})",
    "sub": "sealed({} - {})",
    "mul": "sealed({} * {})",
    "div": "exact_div({}, {})",
    "sqrt": "exact_sqrt({})",
    "neg": "bitcast<f32>(bitcast<u32>({}) ^ 0x80000000u)",
    "abs": "bitcast<f32>(bitcast<u32>({}) & 0x7fffffffu)",
    "floor": "floor({})",
    "rint": "round({})",
    "larger": "max({}, {})",
}


def type_name(dtype: DType) -> str:
    return "bool" if dtype is bool_ else "wide" if dtype.itemsize == 8 else f"{dtype.kind}32"


def to_words(name: str, dtype: DType) -> list[str]:
    if dtype.itemsize == 8:
        return [f"low_of({name})", f"high_of({name})"]
    return [name if dtype.kind == "u" else f"u32({name})" if dtype is bool_ else f"bitcast<u32>({name})"]


def from_words(words: list[str], dtype: DType) -> str:
    """Only the low bits of a word count for a narrower dtype."""
    if dtype.itemsize == 8:
        return f"wide_of({words[0]}, {words[1]})"
    unused = 32 - 8 * dtype.itemsize
    if dtype.kind == "u":
        return f"(({words[0]}) & {(1 << (32 - unused)) - 1}u)" if unused else words[0]
    if dtype is bool_:
        return f"(({words[0]}) != 0u)"
    return (
        f"(bitcast<i32>(({words[0]}) << {unused}u) >> {unused}u)"
        if unused
        else f"bitcast<{type_name(dtype)}>({words[0]})"
    )


def literal(number: float, dtype: DType) -> str:
    """Through a call, since WGSL rejects constant expressions that overflow or give an infinity."""
    if dtype is bool_:
        return "true" if number else "false"
    if dtype is float32:
        plain = f"number(0x{struct.pack('>f', number).hex()}u)"
        return plain if 0 < abs(number) < math.inf else f"sealed({plain})"  # Or x * 0 would become 0.
    bits = int.from_bytes(struct.pack(">d", number)) if dtype.kind == "f" else int(number) % 2**64
    return from_words([f"word({bits & 0xFFFFFFFF}u)", f"{bits >> 32}u"], dtype)


def expression(item: Value, names: tuple[str, ...]) -> str:
    op, dtype = item.op, item.args[0].dtype
    if op == "select":
        return f"select({names[2]}, {names[1]}, {names[0]})"
    if op == "bitcast":
        return names[0] if dtype.itemsize == 8 else from_words(to_words(names[0], dtype), item.dtype)
    if op == "convert":
        return _converted(names[0], dtype, item.dtype)
    if op == "widen":
        return f"unpack2x16float({names[0]}).x"
    if op == "count_bits":
        return f"i32(countOneBits({names[0]}))"
    if dtype is float32:
        return _float(item, names)
    op, a, b = ("sub", literal(0, dtype), names[0]) if op == "neg" else (op, names[0], names[1])
    return _wide(op, a, b, dtype.kind == "i") if dtype.itemsize == 8 else _small(op, a, b, dtype)


def _float(item: Value, names: tuple[str, ...]) -> str:
    if item.op == "fma":  # Sums of products stay open to the driver, and so stay fast; polynomials do not.
        form = "sealed(fma({}))" if any(arg.op == "const" for arg in item.args) else "fma({})"
        return form.format(", ".join(names))
    if item.op == "sub" and names[0] == names[1]:  # Not 0 if it is infinite.
        names = names[0], f"sealed({names[1]})"
    if item.op not in _TESTS:
        return _FLOAT_FORMS[item.op].format(*names)
    suspects = {
        name: None for name, arg in zip(names, item.args, strict=True) if arg.op != "const" or arg.attr != arg.attr
    }
    plain = f"({names[0]} {_OPERATORS[item.op]} {names[1]})"
    return plain + "".join(f" | is_nan({name})" if item.op == "ne" else f" & !is_nan({name})" for name in suspects)


def _small(op: str, a: str, b: str, dtype: DType) -> str:
    if dtype is bool_:
        return f"{a} {_OPERATORS['ne' if op == 'xor' else op]} {b}"
    plain = f"{a} {_OPERATORS[op]} {to_words(b, dtype)[0] if op in ('shl', 'shr') else b}"
    if op == "rem" and dtype.kind == "i":  # Some drivers give the divisor's sign, or nothing sensible.
        plain = f"{a} - {a} / {b} * {b}"
    return from_words(to_words(f"({plain})", dtype), dtype) if dtype.itemsize < 4 and op not in _TESTS else plain


def _wide(op: str, a: str, b: str, signed: bool) -> str:
    suffix = "_signed" * (signed and op in ("div", "rem", "shr", "lt", "le"))
    if op in ("and", "or", "xor"):
        return f"{a} {_OPERATORS[op]} {b}"
    if op in ("le", "ne"):
        return f"!wide_{'lt' if op == 'le' else 'eq'}{suffix}({b}, {a})"
    return f"wide_{op}{suffix}({a}, {f'low_of({b})' if op in ('shl', 'shr') else b})"


def _converted(name: str, source: DType, target: DType) -> str:
    if target is float32:
        if source.itemsize == 8:
            plain = f"wide_to_float{'_signed' * (source.kind == 'i')}({name})"
        else:
            plain = f"word_to_float({name})" if source.kind == "u" and source.itemsize == 4 else f"f32({name})"
        return f"sealed({plain})"  # Or x * false would become 0.
    if source is float32:
        return f"float_to_wide({name})" if target.itemsize == 8 else f"{type_name(target)}({name})"
    if target.itemsize < 8:
        return from_words(to_words(name, source), target)
    if source.itemsize == 8:
        return name
    return f"wide_signed({name})" if source.kind == "i" else f"wide_of({to_words(name, source)[0]}, 0u)"
