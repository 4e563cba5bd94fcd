"""Rules for sources, elementwise ops, views, reductions and indexing."""

import math
import re
from typing import Any

from parigrad.core.dtypes import bool_, float32, int32, int64, limits, uint32
from parigrad.core.shapes import replaced
from parigrad.graph.op import OPS, Node, check_dtype
from parigrad.io.graphs.rules.base import MAX_ELEMENTS, Site, check_axis, check_type, require, rule, safe_index
from parigrad.ops.casts import BITCAST
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import TAKE, checked
from parigrad.ops.sources import CONSTANT, RESULT, iota
from parigrad.ops.views import concat

_MAX_SCATTERED = 1 << 31  # Some targets plan a step for every few thousand.


@rule("input param stored", 0, name=str)
def _leaf(op: str, site: Site, name: str) -> Node:
    require((op, name) in site.leaves, f"there is no array named {name!r}.")
    return site.leaves[op, name]


@rule("constant", 0, bits=str)
def _constant(op: str, site: Site, bits: str) -> Node:
    dtype = site.type.dtype
    pattern = "0[01]" if dtype is bool_ else f"[0-9a-f]{{{2 * dtype.itemsize}}}"
    require(re.fullmatch(pattern, bits), f"{bits!r:.40} is not one {dtype} in hexadecimal.")
    return Node(CONSTANT, (), {"bits": bytes.fromhex(bits)}, (), dtype, site.device)


@rule("iota", 0)
def _iota(op: str, site: Site) -> Node:
    length, dtype = math.prod(site.type.shape), site.type.dtype
    check_dtype(op, dtype, (int64, int32, uint32))
    require(length <= limits(dtype)[1], f"{dtype} cannot count to {length}.")
    return iota(length, site.device, dtype)


def _elementwise(op: str, site: Site, first: Node, *others: Node, **attrs: Any) -> Node:
    check_dtype(op, first.dtype, OPS[op].dtypes)
    for other in others:
        check_type("every operand", other, *first.type)
    return OPS[op](first, *others, **attrs)


rule("negative abs floor round sqrt exp log log1p tanh sigmoid erf sin cos", 1)(_elementwise)
rule("exp2 expm1 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh signbit real imag", 1)(_elementwise)
rule("hypot atan2 logaddexp fmod copysign nextafter complex_of", 2)(_elementwise)
rule("fma split_power", 3)(_elementwise)
rule("pairs from_pairs", 1)(_elementwise)
rule("add subtract multiply divide floor_divide remainder power chain maximum minimum", 2)(_elementwise)
rule("less less_equal equal not_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift", 2)(_elementwise)


@rule("threefry", 4, word=int)
def _threefry(op: str, site: Site, *words: Node, word: int) -> Node:
    require(word in (0, 1), f"word must be 0 or 1, not {word}.")
    return _elementwise(op, site, *words, word=word)


@rule("where", 3)
def _where(op: str, site: Site, condition: Node, a: Node, b: Node) -> Node:
    check_type("the condition", condition, a.shape, bool_)
    check_type("the last operand", b, *a.type)
    return WHERE(condition, a, b)


@rule("cast", 1)
def _cast(op: str, site: Site, x: Node) -> Node:
    return x.astype(site.type.dtype)


@rule("bitcast", 1)
def _bitcast(op: str, site: Site, x: Node) -> Node:
    for dtype in (x.dtype, site.type.dtype):
        check_dtype(op, dtype, (float32, int32, uint32))
    return x if x.dtype is site.type.dtype else BITCAST(x, dtype=site.type.dtype)


@rule("reshape", 1)
def _reshape(op: str, site: Site, x: Node) -> Node:
    return x.reshape(site.type.shape)


@rule("broadcast", 1)
def _broadcast(op: str, site: Site, x: Node) -> Node:
    return x.broadcast_to(site.type.shape)


@rule("permute", 1, axes=tuple)
def _permute(op: str, site: Site, x: Node, axes: tuple[int, ...]) -> Node:
    require(sorted(axes) == list(range(x.ndim)), f"axes {axes} must name each axis of {x.type} once.")
    return x.permute(*axes)


@rule("slice", 1, axis=int, start=int, length=int, step=int)
def _slice(op: str, site: Site, x: Node, axis: int, start: int, length: int, step: int) -> Node:
    check_axis(x, axis)
    require(length >= 0 and step, f"a slice cannot have length {length} and step {step}.")
    if length == 0:
        return x.slice(axis, 0, 0)
    last, extent = start + (length - 1) * step, x.shape[axis]
    require(0 <= start < extent and 0 <= last < extent, f"it reads from {start} to {last} of an axis of size {extent}.")
    return x.slice(axis, start, length, step if length > 1 else 1)


@rule("concat", 1, 16, axis=int)
def _concat(op: str, site: Site, *parts: Node, axis: int) -> Node:
    check_axis(parts[0], axis)
    require(all(part.dtype is parts[0].dtype for part in parts), "its operands differ in dtype.")
    return concat(parts, axis)


@rule("sum prod max min", 1, axes=tuple)
def _reduce(op: str, site: Site, x: Node, axes: tuple[int, ...]) -> Node:
    for axis in axes:
        check_axis(x, axis)
    return x.reduce(op, axes, keepdims=True)


def _along_axis(op: str, site: Site, x: Node, axis: int, **attrs: bool) -> Node:
    check_axis(x, axis)
    return OPS[op](x, axis=axis, **attrs)


rule("cumsum cumprod cummax cummin", 1, axis=int, reverse=bool, exclusive=bool)(_along_axis)
rule("argsort", 1, optional="descending", axis=int, descending=bool)(_along_axis)


@rule("searchsorted", 2, right=bool)
def _searchsorted(op: str, site: Site, table: Node, sought: Node, right: bool) -> Node:
    require(table.ndim and sought.ndim, "its operands need an axis.")
    check_type("the values", sought, (*table.shape[:-1], sought.shape[-1]), table.dtype)
    return OPS[op](table, sought, right=right)


@rule("check_index", 1, size=int, wrap=bool)
def _check_index(op: str, site: Site, index: Node, size: int, wrap: bool) -> Node:
    check_type("the indices", index, index.shape, int64)
    require(0 <= size <= MAX_ELEMENTS, f"an axis cannot have size {size}.")
    return checked(index, size, wrap)


@rule("take", 2, axis=int)
def _take(op: str, site: Site, x: Node, index: Node, axis: int) -> Node:
    return TAKE(x, safe_index(x, index, axis), axis=axis)


@rule("scatter scatter_add", 3, axis=int)
def _scatter(op: str, site: Site, x: Node, index: Node, updates: Node, axis: int) -> Node:
    require(index.size <= _MAX_SCATTERED, "it has more than 2**31 indices.")
    index = safe_index(x, index, axis)
    check_type("the updates", updates, replaced(x.shape, axis, *index.shape), x.dtype)
    return OPS[op](x, index, updates, axis=axis)


@rule("result", 1, index=int)
def _result(op: str, site: Site, node: Node, index: int) -> Node:
    require(0 <= index < len(node.results), f"its operand has no result {index}.")
    return RESULT(node, index=index)
