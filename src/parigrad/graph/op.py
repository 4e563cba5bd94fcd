"""The op record, the table of all ops, and the node on which rules and composites are written."""

from __future__ import annotations

import struct
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import (
    ALL_DTYPES,
    LOW_PRECISION_SET,
    DType,
    Scalar,
    bool_,
    float32,
    float64,
    int64,
    is_complex,
    is_float,
    is_inexact,
    limits,
    rounded_once,
)
from parigrad.core.errors import ArgumentError, DeviceError, DTypeError
from parigrad.core.modes import Source, modes, user_source
from parigrad.core.shapes import Axes, Shape, as_axes, broadcast_shapes
from parigrad.core.sizes import Size, has_sizes
from parigrad.core.source_digest import is_importing_own_module
from parigrad.core.symbols import applied, plain
from parigrad.graph.node import ArrayType, GraphNode
from parigrad.graph.samples import Sample
from parigrad.graph.schema import (
    ABSENT,
    REQUIRED,
    STRING,
    Attr,
    Operands,
    Range,
    SizeParts,
    checked_attrs,
    misfit,
    tuple_of,
)

Kind: TypeAlias = Literal["source", "elementwise", "view", "reduce", "index", "composite", "opaque"]
Accuracy: TypeAlias = Literal["exact", "elementary", "accumulated"]

_MAX_FORMS = 256
_MAX_FLOAT32 = float(np.finfo(float32).max)
_pack_float32, _pack_int64 = struct.Struct("=f").pack, struct.Struct("=q").pack


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """All that is known of one op.

    `operands` names its inputs, and `attrs` declares its attributes. A call passes optional operands by place or by
    name. An op with several of them gives its rules `None` for each that is left out.
    `type_rule(*inputs, **attrs)` checks them, and gives the result's type, or a list of types for several results.
    `check(*inputs, **attrs)` has the checks that would slow recording down, which only `verified_types` makes. That of
    an op with no operands gets the node's type in their place.
    `reference(*arrays, **attrs)` computes it in NumPy.
    `vjp(grad, out, *inputs, **attrs)` gives a cotangent or `None` for each input; for several results, `grad` and
    `out` are tuples. `decomposition(*inputs, **attrs)` is a composite's meaning in simpler ops, and its default
    derivative.
    `batch(*inputs, **attrs)` applies it to every example at once: each input and each result has one more axis, in
    front. An input that all examples share arrives broadcast, and `shared` undoes that. Elementwise ops and
    composites need no such rule.
    `complex_form(op, *inputs, **attrs)` is recorded in its place when its first operand is complex.
    `trusted_indices(*inputs, **attrs)` names the operands that kernels use as indices with no check, each with the
    size that it must stay below. `value_range(node, *ranges)` bounds an integer result, given the same of each operand.
    """

    name: str
    kind: Kind
    type_rule: Callable[..., Any]
    operands: Operands = field(kw_only=True)
    attrs: Mapping[str, Attr] = field(default_factory=dict, kw_only=True)
    check: Callable[..., object] | None = field(default=None, kw_only=True)
    reference: Callable[..., Any] | None = None
    vjp: Callable[..., Sequence[Node | None]] | None = None
    decomposition: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None
    complex_form: Callable[..., Node] | None = None
    trusted_indices: Callable[..., Mapping[str, int]] | None = None
    value_range: Callable[..., Range | None] | None = None
    dtypes: tuple[DType, ...] = ALL_DTYPES
    samples: Sequence[Sample] = ()
    accuracy: Accuracy = "exact"
    checks_indices: bool = False  # Whether it can meet an index out of range, which the plan then reports.
    is_stored: bool = True  # Whether a graph file may hold it. If not, the file gets its decomposition.
    reference_needs_dtype: bool = False  # Whether its reference must get floats as they are, and not in float64.
    # Whether in half floats it moves so few bytes that accurate elementary functions would decide its speed.
    allows_fast_math: bool = False
    is_built_in: bool = field(init=False)  # If not, the hash of our source says nothing of its rules.
    size_attrs: Mapping[str, SizeParts] = field(init=False)
    _marks: frozenset[str] = field(init=False)
    # Counts of operands, with attributes, that need no second look. None holds a graph or a function alive.
    _valid_forms: set[tuple[Any, ...]] = field(init=False, default_factory=set)
    _remembers_forms: bool = field(init=False)
    _checks_form: bool = field(init=False)  # Primitives are recorded too often for it.

    def __post_init__(self) -> None:
        derived = {
            "is_built_in": is_importing_own_module(),
            "size_attrs": {name: attr.sizes for name, attr in self.attrs.items() if attr.sizes is not None},
            "_marks": frozenset(name for name, attr in self.attrs.items() if attr.is_mark),
            "_remembers_forms": all(attr.is_stored or attr.default is not REQUIRED for attr in self.attrs.values()),
            "_checks_form": self.kind in ("composite", "opaque"),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    def __call__(self, *inputs: Any, **attrs: Any) -> Node:
        if self.kind == "elementwise":
            inputs = _aligned(self.name, inputs)
        elif self._checks_form:
            while inputs[-1] is None:
                inputs = inputs[:-1]
            try:
                is_known = None not in inputs and (len(inputs), *attrs.items()) in self._valid_forms
            except TypeError:  # An attribute cannot be hashed.
                is_known = False
            if not is_known:
                inputs, attrs = self._checked_form(inputs, attrs)
        device = inputs[0].device
        for node in inputs:
            if node.device is not device:
                raise DeviceError(
                    f"{self.name}: operands live on {device} and {node.device}. Move one with .to_device('{device}')."
                )
        if self.complex_form is not None and inputs[0].dtype.kind == "c":
            return self.complex_form(self, *inputs, **attrs)
        try:
            result = self.type_rule(*inputs, **(self.unmarked(attrs) if attrs and self._marks else attrs))
        except TypeError:
            self._checked_form(inputs, attrs)  # It knows better than Python what is wrong with a call.
            raise
        if type(result) is not list:
            return Node(self, inputs, attrs, result[0], result[1], device, modes.source or user_source(2))
        node = Node(self, inputs, attrs, (), bool_, device)
        node.results = tuple(map(ArrayType._make, result))
        return node

    def on(self, inputs: tuple[Node, ...], attrs: dict[str, Any], source: Source | None = None) -> Node:
        """As a call, at half the cost, where only the type rule has anything to check and there is one result."""
        shape, dtype = self.type_rule(*inputs, **attrs)
        return Node(self, inputs, attrs, shape, dtype, inputs[0].device, source or user_source(2))

    def _checked_form(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.operands.optional:
            inputs = self.operands.packed(self.name, inputs, attrs)
        attrs = checked_attrs(self.name, self.attrs, attrs)
        self.operands.check(self.name, len(inputs), attrs.get(ABSENT, ()))
        if self._remembers_forms and len(self._valid_forms) < _MAX_FORMS and not has_sizes(attrs):
            self._valid_forms.add((len(inputs), *attrs.items()))
        return inputs, attrs

    def unmarked(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """The attributes that its rules take."""
        return attrs if self._marks.isdisjoint(attrs) else {x: attrs[x] for x in attrs if x not in self._marks}

    def verified_types(self, inputs: Sequence[Node], attrs: dict[str, Any], claimed: ArrayType | None = None) -> Any:
        """As the type rule, after every check that the op has. An op with no operands has the `claimed` type."""
        attrs = self.unmarked(checked_attrs(self.name, self.attrs, attrs))
        self.operands.check(self.name, len(inputs), attrs.get(ABSENT, ()))
        if self.kind == "elementwise" and any(x.shape != inputs[0].shape for x in inputs):
            raise misfit(self.name, inputs, "all the same")
        if not inputs:
            if claimed is None:
                raise ArgumentError(f"{self.name}: it has no operands to take a type from, so it needs one of its own.")
            if self.check is not None:
                self.check(claimed, **attrs)
            return claimed
        if self._checks_form:  # Then `check` may rely on the type rule, and otherwise the type rule on `check`.
            self.type_rule(*inputs, **attrs)
        if self.check is not None:
            self.check(*inputs, **attrs)
        return self.type_rule(*inputs, **attrs)

    def all(self, *inputs: Any, **attrs: Any) -> tuple[Node, ...]:
        """Applies the op, and gives each of its results."""
        results = results_of(node := self(*inputs, **attrs))
        if node.results:
            node.pickers = [*map(weakref.ref, results)]
        return results

    def on_host(self, *arrays: np.ndarray, **attrs: Any) -> Any:
        """The reference on widened floats. In float64, some builds of NumPy miss an elementary function's promise."""
        assert self.reference is not None
        precise = np.longdouble if self.accuracy == "elementary" else float64
        return self.reference(*(x.astype(precise) if is_float(x.dtype) else x for x in arrays), **attrs)

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, Op] = {}


LOWERED_OPS: dict[str, Op] = {}  # Those that only the compiler makes.
# Each defines more of those. A plan from the disk can name one in a process that has lowered nothing.
lowered_op_loaders: list[Callable[[], None]] = []


def _with_gaps(rule: Callable[..., Any], operands: Operands, is_vjp: bool) -> Callable[..., Any]:
    """A rule that gets `None` for each absent operand, as one that takes a node's own inputs and attributes."""
    lead = 2 if is_vjp else 0

    def apply(*values: Any, absent: Sequence[str] = (), **attrs: Any) -> Any:
        slots = operands.with_gaps(values[lead:], absent)
        made = rule(*values[:lead], *slots, **attrs)
        return [grad for grad, x in zip(made, slots, strict=True) if x is not None] if is_vjp else made

    return apply


def _record(name: str, kind: Kind, signature: str, rules: dict[str, Any]) -> Op:
    operands = Operands(signature)
    if len(operands.optional) > 1:
        rules["attrs"] = {**rules.get("attrs", {}), ABSENT: tuple_of(STRING).optional(())}
        for role in rules.keys() & {
            "type_rule",
            "check",
            "reference",
            "vjp",
            "decomposition",
            "batch",
            "trusted_indices",
        }:
            rules[role] = rules[role] and _with_gaps(rules[role], operands, role == "vjp")
    return Op(name, kind, operands=operands, **rules)


def define_op(name: str, kind: Kind, type_rule: Callable[..., Any], *, operands: str, **rules: Any) -> Op:
    """`operands` is a signature, such as `"a b bias?"`. The other arguments are the fields of `Op`."""
    OPS[name] = op = _record(name, kind, operands, rules | {"type_rule": type_rule})
    return op


def define_lowered_op(name: str, kind: Kind, type_rule: Callable[..., Any], *, operands: str, **rules: Any) -> Op:
    LOWERED_OPS[name] = op = _record(name, kind, operands, rules | {"type_rule": type_rule, "is_stored": False})
    return op


def define_variant(name: str, op: Op, **marks: Attr) -> Op:
    """A lowered op that takes what `op` takes, and stands for one way to compute it."""
    LOWERED_OPS[name] = variant = Op(
        name, "opaque", op.type_rule, operands=op.operands, attrs={**op.attrs, **marks}, check=op.check, is_stored=False
    )
    return variant


def op_named(name: str) -> Op | None:
    """The record of a kernel's `Call`."""
    if name not in OPS and name not in LOWERED_OPS:
        for load in lowered_op_loaders:
            load()
    return OPS.get(name) or LOWERED_OPS.get(name)


def named_operands(applied: Any, values: Sequence[Any] | None = None) -> SimpleNamespace:
    """The operands of a node or of a kernel's `Call` by name, or `values` that stand for them one for one.

    An optional operand that is left out is `None`, and a variadic one is a tuple.
    """
    if isinstance(applied, Node):
        op, own = applied.op, applied.inputs
    else:
        op, own = op_named(applied.op) or LOWERED_OPS[applied.op], applied.operands
    absent = dict(applied.attrs).get(ABSENT, ())
    return SimpleNamespace(**op.operands.by_name(own if values is None else values, absent))


def results_of(node: Node) -> tuple[Node, ...]:
    if not node.results:
        return (node,)
    result, device, source = OPS["result"], node.device, node.source
    # Each has a tuple of inputs of its own, since evaluation counts the references to a node.
    return tuple([Node(result, (node,), {"index": n}, x[0], x[1], device, source) for n, x in enumerate(node.results)])


def shared(x: Node) -> Node | None:
    """For an input of a batching rule, the one example if it is known to be the same in all."""
    is_repeated = x.op is OPS["broadcast"] and x.inputs and x.inputs[0].shape == x.shape[1:]
    return x.inputs[0] if is_repeated else None


def along_next_axis(name: str) -> Callable[..., Any]:
    """The batching rule of an op that works along `axis` or `axes`, and alike along all others."""

    def batch(*inputs: Node, **attrs: Any) -> Any:
        moved = {"axis": attrs["axis"] + 1} if "axis" in attrs else {"axes": tuple(n + 1 for n in attrs["axes"])}
        node = OPS[name](*inputs, **attrs | moved)
        return results_of(node) if node.results else node

    return batch


def constant(value: Scalar | complex, dtype: DType, device: Device) -> Node:
    if type(value) is Size:
        if dtype.kind in "iu" and not limits(dtype)[0] <= value <= limits(dtype)[1] or is_complex(dtype):
            return constant(int(value), dtype, device)
        return Node(OPS["size"], (), {"value": value}, (), dtype, device)
    # Bits, because as dictionary keys 0.0 equals -0.0 and no NaN equals another.
    try:
        bits = scalar_bits(value if type(value) is float or type(value) is int else plain(value), dtype)
    except ArgumentError:  # Raised again so that a symbol hears of it, since the traced function may catch it.
        bits = applied(scalar_bits, value, dtype)
    node = Node(OPS["constant"], (), {"bits": bits}, (), dtype, device, modes.source or user_source(2))
    return node if (replace := modes.replace_constant) is None else replace(node, value)


def scalar_bits(value: Scalar | complex, dtype: DType) -> bytes:
    if dtype is float32 and type(value) in (float, int) and -_MAX_FLOAT32 <= value.real <= _MAX_FLOAT32:
        return _pack_float32(value)  # The commonest case, at a tenth of NumPy's cost.
    if dtype is int64 and type(value) is int and -1 << 63 <= value < 1 << 63:
        return _pack_int64(value)
    if type(value) is int and value == 0:
        return bytes(dtype.itemsize)
    if isinstance(value, complex):
        if not is_complex(dtype) and dtype is not bool_:
            raise DTypeError(f"{value} is complex, so it does not fit in {dtype}. Use complex64, or its .real.")
        with np.errstate(over="ignore"):
            bits = np.array(value).astype(dtype).tobytes()
    elif is_inexact(dtype):
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ArgumentError("a Python integer is too large for any float. Use math.inf.")
        with np.errstate(over="ignore"):
            exact = np.array(float(value))
            bits = (rounded_once(exact, dtype) if dtype in LOW_PRECISION_SET else exact.astype(dtype)).tobytes()
    else:
        least, most = limits(dtype)
        if dtype is not bool_ and not least <= value <= most:
            raise ArgumentError(f"{value} does not fit in {dtype}. Cast the array to a wider dtype first.")
        bits = np.array(value, dtype).tobytes()
    return bits


def _aligned(name: str, inputs: tuple[Any, ...]) -> tuple[Node, ...]:
    """Gives Python scalars the dtype of the last node, and broadcasts everything to one shape."""
    first = inputs[0]
    for node in inputs:
        # The ranks come first, since to compare a run-time size with an extent that it happens to equal would pin it.
        if type(node) is not Node or len(node.shape) != len(first.shape) or node.shape != first.shape:
            break
    else:
        return inputs
    if len(inputs) == 2 and type(first) is Node and type(inputs[1]) is not Node:
        return first, first.filled(inputs[1])
    nodes = [node for node in inputs if type(node) is Node]
    shape = broadcast_shapes(name, *[node.shape for node in nodes])
    return tuple([(node if type(node) is Node else nodes[-1].scalar(node)).broadcast_to(shape) for node in inputs])


def _binary(name: str, reflected: bool = False) -> Callable[[Node, Node | Scalar | complex], Node]:
    if reflected:
        return lambda self, other: OPS[name](other, self)

    def apply(self: Node, other: Any) -> Node:
        if self.dtype.kind == "c":
            return OPS[name](self, other)
        if type(other) is not Node:
            return OPS[name].on((self, self.filled(other)), {})
        if len(other.shape) == len(self.shape) and other.shape == self.shape and other.device is self.device:
            return OPS[name].on((self, other), {})
        return OPS[name](self, other)

    return apply


class Node(GraphNode[Op]):
    """A graph node with operators. Nothing promotes here: operands share a dtype, which Python scalars take."""

    __slots__ = ()
    inputs: tuple[Node, ...]

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __lshift__, __rshift__ = _binary("left_shift"), _binary("right_shift")
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    equals, differs = _binary("equal"), _binary("not_equal")
    maximum, minimum = _binary("maximum"), _binary("minimum")

    def __neg__(self) -> Node:
        return OPS["negative"](self)

    def __invert__(self) -> Node:
        return self ^ (-1 if self.dtype.kind == "i" else limits(self.dtype)[1])

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"

    def scalar(self, value: Scalar | complex) -> Node:
        return constant(value, self.dtype, self.device)

    def filled(self, value: Scalar | complex, shape: Shape | None = None) -> Node:
        number, shape = constant(value, self.dtype, self.device), self.shape if shape is None else shape
        if not shape or number.op.name != "constant":
            return number.broadcast_to(shape)
        return Node(OPS["broadcast"], (number,), {"shape": shape}, shape, self.dtype, self.device, number.source)

    def astype(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else OPS["cast"](self, dtype=dtype)

    def wide(self) -> Node:
        return self.astype(float32) if self.dtype in LOW_PRECISION_SET else self

    def _view(self, op: Op, attrs: dict[str, Any], attr: Any) -> Node:
        """Views are half of all nodes, and need none of the checks in a call of an op but its type rule."""
        source = modes.source or user_source(3)
        return Node(op, (self,), attrs, op.type_rule(self, attr)[0], self.dtype, self.device, source)

    def reshape(self, shape: Shape) -> Node:
        is_same = len(shape) == len(self.shape) and shape == self.shape
        return self if is_same else self._view(OPS["reshape"], {"shape": shape}, shape)

    def broadcast_to(self, shape: Shape) -> Node:
        is_same = len(shape) == len(self.shape) and shape == self.shape
        return self if is_same else self._view(OPS["broadcast"], {"shape": shape}, shape)

    def permute(self, *axes: int) -> Node:
        return self if axes == tuple(range(len(self.shape))) else self._view(OPS["permute"], {"axes": axes}, axes)

    def transposed(self) -> Node:
        """With the last two axes swapped."""
        last = len(self.shape) - 1
        return self.permute(*range(last - 1), last, last - 1)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> Node:
        if (start, length, step) == (0, self.shape[axis], 1):
            return self
        if step != 1 and length <= 1 and abs(step) > self.shape[axis]:  # No index could hold that stride.
            step = 1
        return OPS["slice"](self, axis=axis % self.ndim, start=start, length=length, step=step)

    def reduce(self, name: str, axis: Axes = None, keepdims: bool = False) -> Node:
        axes = tuple(range(len(self.shape)) if axis is None else sorted(as_axes(axis, len(self.shape))))
        if not axes:
            return self
        kept = OPS[name](self, axes=axes) if self.dtype.kind == "c" else OPS[name].on((self,), {"axes": axes})
        if keepdims:
            return kept
        shape = () if axis is None else tuple([n for i, n in enumerate(self.shape) if i not in axes])
        return Node(OPS["reshape"], (kept,), {"shape": shape}, shape, kept.dtype, kept.device, kept.source)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Node:
        return self.reduce("sum", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Node:
        return self.reduce("max", axis, keepdims)

    def row_mean(self) -> Node:
        """The mean over the last axis, which is kept."""
        return self.sum(-1, keepdims=True) / self.shape[-1]
