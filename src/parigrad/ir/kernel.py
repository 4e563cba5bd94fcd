"""The kernel IR: typed vector values in structured blocks, and the builder that makes them.

A kernel runs `programs` times, independently. On a GPU a program is a block of `threads` threads. Values are bool, an
integer, float32 or float64, in one or more lanes; low-precision floats are their bits. The builder shares equal pure
values and places each in the outermost block that it can, so printers need no optimiser.
`instructions.py` lists the ops.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from parigrad.core.dtypes import DType, Scalar, bool_, int32, is_float, uint32, unsigned_like, widened
from parigrad.core.shapes import round_up
from parigrad.core.sizes.polynomials import Monomial, Polynomial
from parigrad.core.sizes.size import Size, from_polynomial

SHARED_MEMORY_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Memory:
    """An argument of the kernel, or with `is_shared` set, memory of one program (shared memory on a GPU)."""

    dtype: DType
    position: int  # The argument's number, or the byte offset in shared memory.
    is_shared: bool = False
    nbytes: int = 0  # Of shared memory.
    start: Value | None = None  # The byte offset, where that is known only at run time. A GPU has none such.

    @property
    def storage(self) -> DType:
        return unsigned_like(self.dtype) if self.dtype is bool_ or widened(self.dtype) is not self.dtype else self.dtype


@dataclass(eq=False)
class Block:
    depth: int
    guarded: bool = True  # It may not run at all, so loads must not move out of it.
    is_open: bool = True
    items: list[Value] = field(default_factory=list)
    assigned: dict[Value, None] = field(default_factory=dict)  # Variables of outer blocks that it sets.


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    if reflected:
        return lambda self, other: self.builder.apply(op, other, self)
    return lambda self, other: self.builder.apply(op, self, other)


class Value:
    """One instruction, and its result if it has one. A `loop` is its own counter, and a `declare` is a variable."""

    __slots__ = ("builder", "op", "args", "dtype", "lanes", "attr", "block", "body", "number")
    body: Block

    def __init__(
        self, builder: Builder, op: str, args: tuple[Value, ...], dtype: DType, lanes: int, attr: Any, block: Block
    ) -> None:
        if attr is not None and Size in (map(type, attr) if type(attr) is tuple else (type(attr),)):
            attr = tuple([int(x) if type(x) is Size else x for x in attr]) if type(attr) is tuple else int(attr)
        self.builder, self.op, self.args, self.attr, self.block = builder, op, args, attr, block
        self.dtype, self.lanes = dtype, int(lanes)  # These are printed as they are, so a size in them is pinned.
        self.number = builder.count = builder.count + 1

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth while the kernel is built; use Builder.when or Value.select")

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        builder = self.builder
        pair = builder.unify(chosen, otherwise)
        lanes = max(self.lanes, pair[0].lanes)
        return builder.pure("select", tuple(x.splat(lanes) for x in (self, *pair)), pair[0].dtype, lanes)

    def minimum(self, other: Operand) -> Value:
        """Keeps a NaN in `self`."""
        return (self > other).select(other, self)

    def maximum(self, other: Operand) -> Value:
        """Keeps a NaN in `self`."""
        return (self < other).select(other, self)

    def convert(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.builder.pure("convert", (self,), dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.builder.pure("bitcast", (self,), dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot spread {self.lanes} lanes over {lanes}"
        if self.op == "const":
            return self.builder.const(self.attr, self.dtype, lanes)
        return self.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The picked lanes of `self` followed by `other`, which has as many."""
        if other is None and list(picks) == list(range(self.lanes)):
            return self
        args = (self,) if other is None else (self, other)
        return self.builder.pure("shuffle", args, self.dtype, len(picks), tuple(picks))

    def padded(self, lanes: int, fill: Scalar = 0) -> Value:
        if lanes == self.lanes:
            return self
        filler = self.builder.const(fill, self.dtype, self.lanes)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], filler)

    def get(self) -> Value:
        return self.builder.emit("get", (self,), self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        builder = self.builder
        builder.emit("set", (self, builder.lift(value, self.dtype).splat(self.lanes)))
        for block in builder.blocks[self.block.depth + 1 :]:
            block.assigned[self] = None


Operand: TypeAlias = Value | Scalar
IntLike: TypeAlias = Value | int  # An index or an offset, known as the kernel is built or only as it runs.


@dataclass(frozen=True)
class Kernel:
    name: str
    arguments: tuple[Memory, ...]
    body: Block
    programs: int
    threads: int
    shared_memory_bytes: int
    # If known, the blocks that should share a GPU's multiprocessor, which limits their registers.
    min_blocks_per_sm: int = 0
    streamed: tuple[Memory, ...] = ()  # Arguments that are read once, which a cache should drop before others.
    sizes: tuple[int, ...] = ()  # What the host works out and passes at each launch, besides the arguments.


_FOLDS: dict[str, Callable[[int, int], int]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = ("lt", "le", "eq", "ne")


class Builder:
    def __init__(
        self,
        index_dtype: DType,
        native_narrowing: bool = False,
        native_widening: bool = False,
        fused_products: bool = True,
        is_gpu: bool = False,
        multiplies_to_divide: Callable[[], bool] = bool,
    ) -> None:
        # Whether indices are below 2**31, and can be multiplied in 64 bits. The answer may take a guard.
        self.multiplies_to_divide = multiplies_to_divide
        self.index_dtype, self.is_gpu = index_dtype, is_gpu
        self.native_narrowing, self.native_widening = native_narrowing, native_widening
        self.fused_products = fused_products  # Whether `fma` is sure to round once.
        self.count = 0
        self.blocks = [Block(0)]
        self.narrow_bits: dict[tuple[Value, DType], Value] = {}  # What a widened value was widened from.
        self.mask: Value | None = None  # The lanes that count, within `masked`.
        self._arguments: list[Memory] = []
        self._shared_memory_bytes = 0
        self._sizes: dict[Monomial, int] = {}
        self._shared: dict[tuple[Any, ...], Value] = {}

    def finish(
        self, name: str, programs: int, threads: int = 1, min_blocks_per_sm: int = 0, streamed: Sequence[Memory] = ()
    ) -> Kernel:
        arguments, body = tuple(self._arguments), self.blocks[0]
        sizes = tuple(from_polynomial(((monomial, 1),)) for monomial in self._sizes)
        resources = programs, int(threads), self._shared_memory_bytes, min_blocks_per_sm
        return Kernel(name, arguments, body, *resources, tuple(streamed), sizes)

    def argument(self, dtype: DType) -> Memory:
        self._arguments.append(Memory(dtype, len(self._arguments)))
        return self._arguments[-1]

    def shared_memory(self, dtype: DType, count: int, align: int = SHARED_MEMORY_ALIGNMENT) -> Memory:
        position = round_up(self._shared_memory_bytes, align)
        nbytes = round_up((int(count) if self.is_gpu else count) * dtype.itemsize, SHARED_MEMORY_ALIGNMENT)
        self._shared_memory_bytes = position + nbytes
        return Memory(dtype, position, True, nbytes, self.lift(position) if type(position) is Size else None)

    def emit(
        self, op: str, args: tuple[Value, ...] = (), dtype: DType = bool_, lanes: int = 0, attr: Any = None
    ) -> Value:
        """Adds an instruction whose place in the program matters."""
        value = Value(self, op, args, dtype, lanes, attr, self.blocks[-1])
        value.block.items.append(value)
        return value

    def pure(
        self, op: str, args: tuple[Value, ...], dtype: DType, lanes: int, attr: Any = None, depth: int = 0
    ) -> Value:
        key = (op, args, dtype, lanes, repr(attr) if op == "const" else attr)
        value = self._shared.get(key)
        if value is None or not value.block.is_open:
            for arg in args:
                assert arg.block.is_open, f"{op} uses a value outside the block that made it"
                depth = max(depth, arg.block.depth)
            value = self._shared[key] = Value(self, op, args, dtype, lanes, attr, self.blocks[depth])
            value.block.items.append(value)
        return value

    def const(self, number: Scalar, dtype: DType, lanes: int = 1) -> Value:
        if type(number) is Size:
            return self._size(number.polynomial).convert(dtype).splat(lanes)
        with np.errstate(over="ignore"):
            return self.pure("const", (), dtype, lanes, dtype.type(number).item())

    def _size(self, polynomial: Polynomial) -> Value:
        """The host passes each product of sizes, so that a kernel needs no division to work them out."""
        total = self.lift(0)
        for monomial, factor in reversed(polynomial):
            if monomial:
                number = self._sizes.setdefault(monomial, len(self._sizes))
                total += self.pure("size", (), self.index_dtype, 1, number) * factor
            else:
                total += factor
        return total

    def lift(self, operand: Operand, dtype: DType | None = None) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.const(operand, self.index_dtype if dtype is None else dtype)

    def unify(self, *operands: Operand) -> tuple[Value, ...]:
        """Gives numbers the dtype of the values among them, and scalars the lanes of the vectors."""
        dtype, lanes = self.index_dtype, 1
        for operand in operands:
            if isinstance(operand, Value):
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
        values = tuple([self.lift(operand, dtype).splat(lanes) for operand in operands])
        assert all(value.dtype is dtype for value in values), f"mixed dtypes: {[value.dtype for value in values]}"
        return values

    def apply(self, op: str, *operands: Operand) -> Value:
        args = self.unify(*operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        if dtype is self.index_dtype and len(args) == 2 and (folded := self._fold_index(op, *args)) is not None:
            return folded
        return self.pure(op, args, bool_ if op in _COMPARISONS else dtype, lanes)

    def _fold_index(self, op: str, a: Value, b: Value) -> Value | None:
        left, right = (x.attr if x.op == "const" else None for x in (a, b))
        if op in _FOLDS and left is not None and right is not None:
            return self.const(_FOLDS[op](left, right), a.dtype, a.lanes)
        if (right, op) in ((0, "add"), (0, "sub"), (1, "mul"), (1, "div")):
            return a
        if (left, op) in ((0, "add"), (1, "mul")):
            return b
        if (op == "mul" and 0 in (left, right)) or (right, op) == (1, "rem"):
            return self.const(0, a.dtype, a.lanes)
        return None

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        args = self.unify(a, b, c)
        assert is_float(args[0].dtype)
        return self.pure("fma", args, args[0].dtype, args[0].lanes)

    def pack(self, scalars: Sequence[Value]) -> Value:
        return scalars[0] if len(scalars) == 1 else self.pure("pack", tuple(scalars), scalars[0].dtype, len(scalars))

    def lane_numbers(self, lanes: int, dtype: DType | None = None) -> Value:
        return self.pack([self.lift(lane, dtype) for lane in range(lanes)])

    def program_id(self) -> Value:
        return self.pure("program_id", (), self.index_dtype, 1)

    def thread(self) -> Value:
        return self.pure("thread", (), int32, 1).convert(self.index_dtype)

    def load(self, memory: Memory, place: IntLike, lanes: int = 1, *, align: int = 1, fixed: bool = False) -> Value:
        """Consecutive elements from a scalar `place` that is a multiple of `align`, or one for each lane of a vector.

        `fixed` promises that no earlier store changed them, which lets the load be shared and leave loops.
        """
        place, lanes, align = self.lift(place), int(lanes), int(align)
        op, lanes = ("gather", place.lanes) if place.lanes > 1 else ("load", lanes)
        args: tuple[Value, ...] = (place,)
        if self.mask is not None and op == "gather":
            args = (self.mask.select(place, place.shuffle([0])),)
        elif self.mask is not None and lanes > 1:
            op, args = "masked_load", (place, self.mask)
        if not fixed:
            return self.emit(op, args, memory.storage, lanes, (memory, align))
        guard = max(block.depth for block in self.blocks if block.guarded)
        return self.pure(op, args, memory.storage, lanes, (memory, align), guard)

    def load_where(self, mask: Value | None, memory: Memory, place: Value, lanes: int) -> Value:
        """On a processor, consecutive elements in the lanes that a mask picks, or in all. The others hold zeros."""
        if mask is None:
            return self.load(memory, place, lanes)
        return self.emit("masked_load", (place, mask), memory.storage, lanes, (memory, 1))

    def store(self, memory: Memory, place: IntLike, value: Value, *, align: int = 1) -> None:
        assert value.dtype is memory.storage, f"cannot store {value.dtype} as {memory.storage}"
        if self.mask is not None and value.lanes > 1:
            self.emit("masked_store", (self.lift(place), value, self.mask), attr=(memory, int(align)))
        else:
            self.emit("store", (self.lift(place), value), attr=(memory, int(align)))

    def increment(self, memory: Memory, place: Value) -> None:
        assert memory.is_shared and memory.dtype is uint32
        self.emit("increment", (place,), attr=(memory, 1))

    def prefetch(self, memory: Memory, place: IntLike) -> None:
        """A hint that this element is needed soon. The place may lie outside the memory."""
        self.emit("prefetch", (self.lift(place),), attr=memory)

    def variable(self, initial: Value) -> Value:
        return self.emit("declare", (initial,), initial.dtype, initial.lanes)

    @contextmanager
    def _nested(self, op: str, args: tuple[Value, ...], guarded: bool, attr: Any = None) -> Iterator[Value]:
        outer, body = self.blocks[-1], Block(len(self.blocks), guarded)
        statement = Value(self, op, args, self.index_dtype, 1, attr, body)
        statement.body = body
        self.blocks.append(body)
        yield statement
        self.blocks.pop().is_open = False
        outer.items.append(statement)  # Only now, so that values hoisted out of the body come before it.

    @contextmanager
    def loop(self, start: IntLike, stop: IntLike, step: int = 1, *, unroll: int = 1) -> Iterator[Value]:
        """`unroll` is a hint, which a printer may ignore."""
        (first, last), step, unroll = self.unify(start, stop), int(step), int(unroll)
        trips = len(range(first.attr, last.attr, step)) if first.op == last.op == "const" else None
        if trips == 1:
            yield first
            return
        with self._nested("loop", (first, last), not trips, (step, unroll)) as counter:
            yield counter

    @contextmanager
    def masked(self, active: IntLike, lanes: int) -> Iterator[None]:
        """On a processor, a block that runs if `active` is positive, whose vector accesses use only so many lanes.

        The other lanes touch no memory, and hold values that mean nothing.
        """
        assert self.mask is None
        count = self.lift(active)
        with self.when(count > 0):
            self.mask = self.lane_numbers(lanes, int32) < count.minimum(lanes).convert(int32)
            yield
            self.mask = None

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self._nested("if", (self.lift(condition, bool_),), True):
            yield
