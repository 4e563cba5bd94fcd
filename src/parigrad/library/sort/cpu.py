"""Sorting and searching on a processor. The operands are [rows, length]; `lowering.py` defines the ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parigrad.core.dtypes import int32, int64, uint32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_sized, minimum
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.impl import define_impl
from parigrad.library.sort.common import DIGIT_BITS, digit_of, key_bits, key_dtype, read_key, search

_PROGRAM_ELEMENTS = 4096
_RANKED_PER_PASS = 48  # Comparing all pairs of so many keys costs about as much as one radix pass over them.
_LINE_BYTES = 64


def argsort_kernel(call: Call, processor: Processor) -> Kernel:
    """A program sorts whole rows in its scratch."""
    builder = Builder(int64)
    (x,), (out,) = declare_tensors(builder, call)
    (rows, length), dtype = x.shape, x.memory.dtype
    rows_per_program = minimum(rows, ceil_div(_PROGRAM_ELEMENTS, length))
    passes, descending = ceil_div(key_bits(dtype), DIGIT_BITS), call.attr("descending", False)
    first = builder.program_id() * rows_per_program
    with builder.loop(first, (first + rows_per_program).minimum(rows)) as row:
        if length <= _RANKED_PER_PASS * min(passes, 4):
            _sort_by_ranks(
                x, out, row, descending, processor.lanes if is_sized(length) else min(processor.lanes, length)
            )
        else:
            _sort_by_digits(x, out, row, descending, passes)
    return builder.finish("argsort", ceil_div(rows, rows_per_program))


def _sort_by_ranks(x: Tensor, out: Tensor, row: Value, descending: bool, lanes: int) -> None:
    """An element's place is the number of those that precede it, which vectors count without a branch."""
    builder, length = x.builder, x.shape[1]
    keys = builder.shared_memory(key_dtype(x.memory.dtype), round_up(length, lanes))
    ranks = builder.shared_memory(int32, round_up(length, lanes))
    with builder.loop(0, length) as column:
        builder.store(keys, column, read_key(x, row, column, descending=descending))
    with builder.loop(0, length, lanes) as start:
        own, rank = builder.load(keys, start, lanes), builder.variable(builder.const(0, int32, lanes))
        columns = builder.lane_numbers(lanes, int32) + start.convert(int32)
        with builder.loop(0, length) as column:
            other = builder.load(keys, column)
            precedes = (other < own) | (other.equals(own) & (column.convert(int32) < columns))
            rank.set(rank.get() + precedes.convert(int32))
        builder.store(ranks, start, rank.get())
    with builder.loop(0, length) as column:
        builder.store(out.memory, out.place(row, builder.load(ranks, column).convert(int64)), column)


def _advance(cursors: Memory, place: Value) -> Value:
    """Adds one to a counter, and gives what it held."""
    held = place.builder.load(cursors, place)
    place.builder.store(cursors, place, held + 1)
    return held.convert(int64)


def _sort_by_digits(x: Tensor, out: Tensor, row: Value, descending: bool, passes: int) -> None:
    """Radix passes, back and forth between two halves of the scratch. A digit that all keys share costs no pass."""
    builder, length, digits = x.builder, x.shape[1], 1 << DIGIT_BITS
    keys, columns = (
        builder.shared_memory(key_dtype(x.memory.dtype), 2 * length),
        builder.shared_memory(int32, 2 * length),
    )
    cursors = builder.shared_memory(uint32, passes * digits)

    def cursor_of(key: Value, number: Value) -> Value:
        return number * digits + ((key >> (number * DIGIT_BITS).convert(key.dtype)) & (digits - 1)).convert(int64)

    with builder.loop(0, passes * digits, 16) as place:
        builder.store(cursors, place, builder.const(0, uint32, 16))
    with builder.loop(0, length) as column:
        key = read_key(x, row, column, descending=descending)
        builder.store(keys, column, key)
        builder.store(columns, column, column.convert(int32))
        for number in range(passes):
            _advance(cursors, cursor_of(key, builder.lift(number)))
    half = builder.variable(builder.lift(0))
    with builder.loop(0, passes) as current:
        source = half.get()
        with builder.when(builder.load(cursors, cursor_of(builder.load(keys, source), current)) < length):
            half.set(length - source)
            total = builder.variable(half.get().convert(uint32))
            with builder.loop(current * digits, current * digits + digits) as place:
                count = builder.load(cursors, place)
                builder.store(cursors, place, total.get())
                total.set(total.get() + count)
            with builder.loop(source, source + length) as place:
                key = builder.load(keys, place)
                target = _advance(cursors, cursor_of(key, current))
                builder.store(keys, target, key)
                builder.store(columns, target, builder.load(columns, place))
    with builder.loop(0, length) as column:
        builder.store(out.memory, out.place(row, column), builder.load(columns, half.get() + column).convert(int64))


class _DigitCounters:
    """One for each digit. Two live in registers: in memory, each step would wait for the last one's store."""

    def __init__(self, builder: Builder, digits: int, initial: Callable[[Value], Value]) -> None:
        self.builder = builder
        self.pair = [builder.variable(initial(builder.lift(digit))) for digit in range(2)] if digits == 2 else []
        if not self.pair:
            self.memory = builder.shared_memory(int64, digits)
            with builder.loop(0, digits) as digit:
                builder.store(self.memory, digit, initial(digit))

    def advance(self, digit: Value) -> Value:
        if not self.pair:
            return _advance(self.memory, digit)
        zeros, ones = (counter.get() for counter in self.pair)
        self.pair[0].set(zeros + 1 - digit)
        self.pair[1].set(ones + digit)
        return zeros + ((ones - zeros) & -digit)

    def get(self, digit: Value) -> Value:
        if not self.pair:
            return self.builder.load(self.memory, digit)
        return digit.equals(0).select(self.pair[0].get(), self.pair[1].get())


@contextmanager
def _over_tile(x: Tensor, tile: Value, span: int) -> Iterator[Value]:
    with x.builder.loop(tile * span, (tile * span + span).minimum(x.shape[1])) as column:
        yield column


def count_digits_kernel(call: Call, processor: Processor) -> Kernel:
    builder = Builder(int64)
    (x,), (out,) = declare_tensors(builder, call)
    rows, digits, tiles = out.shape
    row, tile = divide(builder.program_id(), tiles)
    counts = _DigitCounters(builder, digits, lambda digit: builder.lift(0))
    with _over_tile(x, tile, call.attr("span")) as column:
        counts.advance(digit_of(read_key(x, row, column, descending=call.attr("descending")), call).convert(int64))
    with builder.loop(0, digits) as digit:
        builder.store(out.memory, out.place(row, digit, tile), counts.get(digit).convert(out.memory.dtype))
    return builder.finish(call.op, rows * tiles)


def distribute_kernel(call: Call, processor: Processor) -> Kernel:
    builder = Builder(int64)
    (x, starts, *given), results = declare_tensors(builder, call)
    rows, digits, tiles = starts.shape
    row, tile = divide(builder.program_id(), tiles)
    cursors = _DigitCounters(
        builder, digits, lambda digit: builder.load(starts.memory, starts.place(row, digit, tile)).convert(int64)
    )
    with _over_tile(x, tile, call.attr("span")) as column:
        key = read_key(x, row, column, descending=call.attr("descending"))
        cargo = builder.load(given[0].memory, given[0].place(row, column)) if given else column
        target = cursors.advance(digit_of(key, call).convert(int64))
        for out, value in zip(results, (cargo, key), strict=False):
            builder.store(out.memory, out.place(row, target), value.convert(out.memory.storage))
            # There are more streams than the processor can follow by itself.
            builder.prefetch(out.memory, out.place(row, target) + _LINE_BYTES // out.memory.dtype.itemsize)
    return builder.finish(call.op, rows * tiles)


def searchsorted_kernel(call: Call, processor: Processor) -> Kernel:
    builder = Builder(int64)
    (table, sought), (out,) = declare_tensors(builder, call)
    rows, count = sought.shape
    first = builder.program_id() * _PROGRAM_ELEMENTS
    with builder.loop(first, (first + _PROGRAM_ELEMENTS).minimum(rows * count)) as place:
        builder.store(out.memory, place, search(call, table, sought, *divide(place, count)))
    return builder.finish(call.op, ceil_div(rows * count, _PROGRAM_ELEMENTS))


define_impl("argsort", "cpu", argsort_kernel)
define_impl("count_digits", "cpu", count_digits_kernel)
define_impl("distribute", "cpu", distribute_kernel)
define_impl("searchsorted", "cpu", searchsorted_kernel)
