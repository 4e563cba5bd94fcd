"""The ops that a graph file can hold, and all that each demands of its operands and attributes.

The compiler trusts its nodes, so whatever passes these rules must be safe to run. Saved files depend on them too: an
op may be added, but no name, attribute or meaning may change.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import FLOATS, bool_, float32, int32, int64, limits, uint32, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.node import ArrayType
from parigrad.core.shapes import Shape, replaced
from parigrad.ops.attention import ATTENTION, ATTENTION_BACKWARD
from parigrad.ops.casts import BITCAST
from parigrad.ops.elementwise import WHERE
from parigrad.ops.indexing import CHECK_INDEX, TAKE, checked
from parigrad.ops.matmul import MATMUL
from parigrad.ops.registry import OPS, Node, check_dtype
from parigrad.ops.sorting import ARGSORT
from parigrad.ops.sources import CONSTANT, RESULT, iota
from parigrad.ops.views import concat

MOST_AXES = 32
MOST_ELEMENTS = 1 << 40
_MOST_SCATTERED = 1 << 31  # Some targets plan a step for every few thousand.
_MOST_PRODUCTS = 1 << 56  # A product without a kernel is composed from an array of them all, whose bytes must count.


class Site(NamedTuple):
    """What a rule knows beside the operands and attributes."""

    type: ArrayType  # As declared.
    device: Device
    leaves: Mapping[tuple[str, str], Node]  # The inputs, parameters and stored arrays, by op and name.


class Rule(NamedTuple):
    """`build(site, *operands, **attrs)` checks them and makes the node."""

    operands: range
    attrs: dict[str, type]
    build: Callable[..., Node]
    has_results: bool


RULES: dict[str, Rule] = {}


def _rule(names: str, least: int, most: int | None = None, *, has_results: bool = False, **attrs: type) -> Any:
    """Registers `build(name, site, ...)` for each of the names."""

    def register(build: Callable[..., Node]) -> None:
        for name in names.split():
            RULES[name] = Rule(range(least, (most or least) + 1), attrs, functools.partial(build, name), has_results)

    return register


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ArgumentError(complaint)


def check_shape(shape: Shape) -> None:
    require(len(shape) <= MOST_AXES, f"a shape may have at most {MOST_AXES} axes, not {len(shape)}.")
    require(min(shape, default=0) >= 0, f"shape {shape} has a negative extent.")
    require(math.prod(n or 1 for n in shape) <= MOST_ELEMENTS, f"shape {shape} spans more than 2**40 elements.")


def _check_type(role: str, node: Node, shape: Shape, dtype: Any) -> None:
    require(node.type == (shape, dtype), f"{role} must be {ArrayType(shape, dtype)}, not {node.type}.")


def _check_axis(x: Node, axis: int) -> None:
    require(0 <= axis < x.ndim, f"{x.type} has no axis {axis}.")


def _check_products(*extents: int) -> None:
    require(math.prod(n or 1 for n in extents) <= _MOST_PRODUCTS, "it needs more than 2**56 multiplications.")


@_rule("input param stored", 0, name=str)
def _leaf(op: str, site: Site, name: str) -> Node:
    require((op, name) in site.leaves, f"there is no array named {name!r}.")
    return site.leaves[op, name]


@_rule("constant", 0, bits=str)
def _constant(op: str, site: Site, bits: str) -> Node:
    dtype = site.type.dtype
    pattern = "0[01]" if dtype is bool_ else f"[0-9a-f]{{{2 * dtype.itemsize}}}"
    require(re.fullmatch(pattern, bits), f"{bits!r:.40} is not one {dtype} in hexadecimal.")
    return Node(CONSTANT, (), {"bits": bytes.fromhex(bits)}, (), dtype, site.device)


@_rule("iota", 0)
def _iota(op: str, site: Site) -> Node:
    length, dtype = math.prod(site.type.shape), site.type.dtype
    check_dtype(op, dtype, (int64, int32, uint32))
    require(length <= limits(dtype)[1], f"{dtype} cannot count to {length}.")
    return iota(length, site.device, dtype)


def _elementwise(op: str, site: Site, first: Node, *others: Node, **attrs: Any) -> Node:
    check_dtype(op, first.dtype, OPS[op].dtypes)
    for other in others:
        _check_type("every operand", other, *first.type)
    return OPS[op](first, *others, **attrs)


_rule("negative abs floor round sqrt exp log log1p tanh sigmoid erf sin cos", 1)(_elementwise)
_rule("add subtract multiply divide floor_divide remainder power chain maximum minimum", 2)(_elementwise)
_rule("less less_equal equal not_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift", 2)(_elementwise)


@_rule("threefry", 4, word=int)
def _threefry(op: str, site: Site, *words: Node, word: int) -> Node:
    require(word in (0, 1), f"word must be 0 or 1, not {word}.")
    return _elementwise(op, site, *words, word=word)


@_rule("where", 3)
def _where(op: str, site: Site, condition: Node, a: Node, b: Node) -> Node:
    _check_type("the condition", condition, a.shape, bool_)
    _check_type("the last operand", b, *a.type)
    return WHERE(condition, a, b)


@_rule("cast", 1)
def _cast(op: str, site: Site, x: Node) -> Node:
    return x.astype(site.type.dtype)


@_rule("bitcast", 1)
def _bitcast(op: str, site: Site, x: Node) -> Node:
    for dtype in (x.dtype, site.type.dtype):
        check_dtype(op, dtype, (float32, int32, uint32))
    return x if x.dtype is site.type.dtype else BITCAST(x, dtype=site.type.dtype)


@_rule("reshape", 1)
def _reshape(op: str, site: Site, x: Node) -> Node:
    return x.reshape(site.type.shape)


@_rule("broadcast", 1)
def _broadcast(op: str, site: Site, x: Node) -> Node:
    return x.broadcast_to(site.type.shape)


@_rule("permute", 1, axes=tuple)
def _permute(op: str, site: Site, x: Node, axes: tuple[int, ...]) -> Node:
    require(sorted(axes) == list(range(x.ndim)), f"axes {axes} must name each axis of {x.type} once.")
    return x.permute(*axes)


@_rule("slice", 1, axis=int, start=int, length=int, step=int)
def _slice(op: str, site: Site, x: Node, axis: int, start: int, length: int, step: int) -> Node:
    _check_axis(x, axis)
    require(length >= 0 and step, f"a slice cannot have length {length} and step {step}.")
    if length == 0:
        return x.narrow(axis, 0, 0)
    last, extent = start + (length - 1) * step, x.shape[axis]
    require(0 <= start < extent and 0 <= last < extent, f"it reads from {start} to {last} of an axis of size {extent}.")
    return x.narrow(axis, start, length, step if length > 1 else 1)


@_rule("concat", 1, 16, axis=int)
def _concat(op: str, site: Site, *parts: Node, axis: int) -> Node:
    _check_axis(parts[0], axis)
    require(all(part.dtype is parts[0].dtype for part in parts), "its operands differ in dtype.")
    return concat(parts, axis)


@_rule("sum max min", 1, axes=tuple)
def _reduce(op: str, site: Site, x: Node, axes: tuple[int, ...]) -> Node:
    for axis in axes:
        _check_axis(x, axis)
    return x.reduce(op, axes, keepdims=True)


@_rule("argsort", 1, axis=int)
def _argsort(op: str, site: Site, x: Node, axis: int) -> Node:
    _check_axis(x, axis)
    return ARGSORT(x, axis=axis)


@_rule("check_index", 1, size=int, wrap=bool)
def _check_index(op: str, site: Site, index: Node, size: int, wrap: bool) -> Node:
    _check_type("the indices", index, index.shape, int64)
    require(0 <= size <= MOST_ELEMENTS, f"an axis cannot have size {size}.")
    return checked(index, size, wrap)


def _safe_index(x: Node, index: Node, axis: int) -> Node:
    """Kernels use indices as they are. Nothing in a file is proof that they are in range, except a check."""
    _check_axis(x, axis)
    _check_type("the indices", index, index.shape, int64)
    if index.op is CHECK_INDEX and index.attrs["size"] <= x.shape[axis]:
        return index
    return checked(index, x.shape[axis], wrap=False)


@_rule("take", 2, axis=int)
def _take(op: str, site: Site, x: Node, index: Node, axis: int) -> Node:
    return TAKE(x, _safe_index(x, index, axis), axis=axis)


@_rule("scatter scatter_add", 3, axis=int)
def _scatter(op: str, site: Site, x: Node, index: Node, updates: Node, axis: int) -> Node:
    require(index.size <= _MOST_SCATTERED, "it has more than 2**31 indices.")
    index = _safe_index(x, index, axis)
    _check_type("the updates", updates, replaced(x.shape, axis, *index.shape), x.dtype)
    return OPS[op](x, index, updates, axis=axis)


@_rule("matmul", 2, 3, tf32=bool)
def _matmul(op: str, site: Site, a: Node, b: Node, *bias: Node, tf32: bool) -> Node:
    require(a.ndim >= 2 and b.ndim >= 2, f"its operands need two axes or more, unlike {a.type} and {b.type}.")
    _check_type("the right operand", b, (*a.shape[:-2], a.shape[-1], b.shape[-1]), a.dtype)
    for node in bias:
        _check_type("the bias", node, b.shape[-1:], a.dtype)
    _check_products(*a.shape, b.shape[-1])
    require(not tf32 or a.dtype is float32, f"tf32 is for float32, not {a.dtype}.")
    return MATMUL(a, b, *bias, **({"tf32": True} if tf32 else {}))


def _check_attention(q: Node, k: Node, v: Node, masks: tuple[Node, ...], scale: float) -> None:
    check_dtype("attention", q.dtype, FLOATS)
    require(q.ndim == k.ndim == v.ndim == 4, f"q, k and v need four axes, unlike {q.type}, {k.type} and {v.type}.")
    (batch, queries, heads, width), (_, keys, groups, value_width) = q.shape, v.shape
    require(groups and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads.")
    _check_type("k", k, (batch, keys, groups, width), q.dtype)
    _check_type("v", v, (batch, keys, groups, value_width), q.dtype)
    for mask in masks:
        dtype = bool_ if mask.dtype is bool_ else widened(q.dtype)
        _check_type("the mask", mask, (batch, heads, queries, keys), dtype)
    _check_products(batch, heads, queries, keys, max(width, value_width))
    require(abs(scale) <= float(np.finfo(float32).max), f"the scale {scale} is not a finite float32.")


@_rule("attention", 3, 4, has_results=True, scale=float, causal=bool)
def _attention(op: str, site: Site, q: Node, k: Node, v: Node, *mask: Node, scale: float, causal: bool) -> Node:
    _check_attention(q, k, v, mask, scale)
    return ATTENTION(q, k, v, *mask, scale=scale, causal=causal)


@_rule("attention_backward", 6, 7, has_results=True, scale=float, causal=bool)
def _attention_backward(op: str, site: Site, *operands: Node, scale: float, causal: bool) -> Node:
    q, k, v, grad, log_total, pull = operands[:6]
    _check_attention(q, k, v, operands[6:], scale)
    _check_type("the gradient", grad, (*q.shape[:3], v.shape[3]), q.dtype)
    for node in (log_total, pull):
        _check_type("each statistic", node, (q.shape[0], q.shape[2], q.shape[1]), widened(q.dtype))
    return ATTENTION_BACKWARD(*operands, scale=scale, causal=causal)


@_rule("result", 1, index=int)
def _result(op: str, site: Site, node: Node, index: int) -> Node:
    require(0 <= index < len(node.results), f"its operand has no result {index}.")
    return RESULT(node, index=index)
