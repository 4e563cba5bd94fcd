"""One pass of a radix sort on a GPU. A block orders its tile in shared memory first, so that its writes coalesce."""

from collections.abc import Callable

from parigrad.core.dtypes import uint32
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import is_sized, minimum
from parigrad.ir.gpu.hardware import WARP, Gpu, barrier
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor, declare_tensors
from parigrad.library.sort.common import DIGIT_BITS, digit_of, read_key

_BLOCK = 1 << DIGIT_BITS  # A thread for each digit.
_SOME_ITEMS, _MAX_ITEMS = 5, 15
_ENOUGH_BLOCKS = 256  # To fill a GPU. Tiles grow only once there are so many.
_ROUND_BITS = 4  # A tile is ordered by so many bits at a time, with a 16-bit counter for each value and thread.
_COUNTER_WORDS = 1 << (_ROUND_BITS - 1)
_TABLE_BYTES = 10 << 10  # All of a block's shared memory but the tile.


def tile_span(rows: int, length: int, moved_bytes: int, gpu: Gpu) -> int:
    """Each thread takes an odd number of items, so that threads reading their own runs use different banks."""
    fitting = (gpu.shared_bytes - _TABLE_BYTES) // (_BLOCK * (moved_bytes + uint32.itemsize))
    most = min(_MAX_ITEMS, fitting)
    items = minimum(most, length // _BLOCK, ceil_div(rows * length, _BLOCK * _ENOUGH_BLOCKS))
    if is_sized(items):  # Each number of items takes a plan of its own.
        items = next((count for count in (most, min(most, _SOME_ITEMS)) if items >= count), 1)
    return _BLOCK * ((items - 1) | 1)


class _Tile:
    """A block's part of a row, whose slots its threads take in turn.

    The last tile ends with the row, so that no load needs a test. Its slots before `overlap` count as empty.
    """

    def __init__(self, call: Call, x: Tensor, tiles: int) -> None:
        builder, span, length = x.builder, call.attr("span"), x.shape[1]
        self.row, self.number = divide(builder.program_id(), tiles)
        self.slots = [builder.thread() + start for start in range(0, span, _BLOCK)]
        self.first = (self.number * span).minimum(length - span)
        self.overlap = self.number * span - self.first
        self.are_filled = [slot >= self.overlap for slot in self.slots]
        self.columns = [self.first + slot for slot in self.slots]
        self.keys = [read_key(x, self.row, column, descending=call.attr("descending")) for column in self.columns]


def count_digits_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    (x,), (out,) = declare_tensors(builder, call)
    rows, digits, tiles = out.shape
    tile, thread, counts = _Tile(call, x, tiles), builder.thread(), builder.shared_memory(uint32, _BLOCK)
    builder.store(counts, thread, builder.const(0, uint32))
    barrier(builder)
    for key, is_filled in zip(tile.keys, tile.are_filled, strict=True):
        with builder.when(is_filled):
            builder.increment(counts, digit_of(key, call).convert(builder.index_dtype))
    barrier(builder)
    with builder.when(thread < digits):
        count = builder.load(counts, thread).convert(out.memory.dtype)
        builder.store(out.memory, out.place(tile.row, thread, tile.number), count)
    return builder.finish(call.op, rows * tiles, _BLOCK)


def _sums_over_block(value: Value) -> tuple[Value, Value]:
    """The sum over the threads before this one, and over all."""
    builder = value.builder
    warp, lane = divide(builder.thread(), WARP)
    totals, before = builder.shared_memory(uint32, _BLOCK // WARP), builder.const(0, uint32)
    for bit in range(WARP.bit_length() - 1):
        other = builder.emit("warp_shuffle", (value,), uint32, 1, 1 << bit)
        before, value = before + (lane & (1 << bit)).differs(0).select(other, 0), value + other
    with builder.when(lane.equals(0)):
        builder.store(totals, warp, value)
    barrier(builder)
    total = builder.const(0, uint32)
    for number in range(_BLOCK // WARP):
        part = builder.load(totals, number)
        before, total = before + (warp > number).select(part, 0), total + part
    return before, total


def _order_by_high_half(builder: Builder, words: Memory, items: int, bits: int) -> None:
    """Stably sorts the words by `bits` bits from bit 16 up. Their top bytes are 0. Barriers come first and last."""
    thread, index = builder.thread(), builder.index_dtype
    counters = builder.shared_memory(uint32, _COUNTER_WORDS * (_BLOCK + _BLOCK // WARP))

    def padded(place: Value) -> Value:
        return place + divide(place, WARP)[0]

    def own_counter(number: Value | int) -> Value:
        return padded(thread) + number * (_BLOCK + _BLOCK // WARP)

    def counter_of(word: Value) -> tuple[Value, Value]:
        """The place of this thread's counter for the word's value, and its lowest bit there."""
        value = word >> (16 + round_number * _ROUND_BITS).convert(uint32)
        place = own_counter((value & (_COUNTER_WORDS - 1)).convert(index))
        return place, (value & _COUNTER_WORDS) * (16 // _COUNTER_WORDS)

    barrier(builder)
    with builder.loop(0, ceil_div(bits, _ROUND_BITS)) as round_number:
        for number in range(_COUNTER_WORDS):
            builder.store(counters, own_counter(number), builder.const(0, uint32))
        ranked = []
        for item in range(items):
            word = builder.load(words, thread * items + item)
            place, half = counter_of(word)
            earlier = builder.load(counters, place)
            builder.store(counters, place, earlier + (builder.const(1, uint32) << half))
            ranked.append(word | ((earlier >> half) << 24))  # One register an item leaves room for more blocks.
        barrier(builder)
        places = [padded(thread * _COUNTER_WORDS) + number for number in range(_COUNTER_WORDS)]
        counts = [builder.load(counters, place) for place in places]
        before, total = _sums_over_block(sum(counts[1:], counts[0]))
        before += total << 16  # The values counted in high halves follow all of those in low halves.
        for place, count in zip(places, counts, strict=True):
            builder.store(counters, place, before)
            before += count
        barrier(builder)
        for word in ranked:
            place, half = counter_of(word)
            slot = ((builder.load(counters, place) >> half) & 0xFFFF) + (word >> 24)
            builder.store(words, slot.convert(index), word & 0xFFFFFF)
        barrier(builder)


def _stashed(tile: _Tile, values: list[Value]) -> Callable[[Value], Value]:
    """Keeps a value for each slot in shared memory, and gives the means to read any of them after a barrier."""
    builder = values[0].builder
    memory = builder.shared_memory(values[0].dtype, len(values) * _BLOCK)
    for slot, value in zip(tile.slots, values, strict=True):
        builder.store(memory, slot, value)
    return lambda slot: builder.load(memory, slot)


def distribute_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    (x, starts, *given), results = declare_tensors(builder, call)
    (rows, digits, tiles), span = starts.shape, call.attr("span")
    tile, thread, index = _Tile(call, x, tiles), builder.thread(), builder.index_dtype
    words, offsets = builder.shared_memory(uint32, span), builder.shared_memory(index, _BLOCK)

    cargo = [builder.load(tensor.memory, tensor.place(tile.row, column)) for tensor in given for column in tile.columns]
    start = builder.load(starts.memory, starts.place(tile.row, thread.minimum(digits - 1), tile.number))
    for slot, key, is_filled in zip(tile.slots, tile.keys, tile.are_filled, strict=True):
        digit = is_filled.select(digit_of(key, call), 0)  # So that the empty slots stay first.
        builder.store(words, slot, (digit << 16) | slot.convert(uint32))
    readers = [_stashed(tile, cargo) if given else lambda slot: tile.first + slot]
    if len(results) > 1:
        readers.append(_stashed(tile, tile.keys))
    builder.store(offsets, thread, start.convert(index) - thread.equals(0).select(tile.overlap, 0))
    _order_by_high_half(builder, words, len(tile.slots), call.attr("bits"))

    # Each digit's offset becomes the distance from its slots to their places in the row.
    ordered = [builder.load(words, slot) for slot in tile.slots]
    for slot, word in zip(tile.slots, ordered, strict=True):
        digit = (word >> 16).convert(index)
        with builder.when((builder.load(words, (slot - 1).maximum(0)) >> 16).differs(word >> 16)):
            builder.store(offsets, digit, builder.load(offsets, digit) - slot)
    barrier(builder)
    for slot, word, is_filled in zip(tile.slots, ordered, tile.are_filled, strict=True):
        target = builder.load(offsets, (word >> 16).convert(index)) + slot
        values = [read_slot((word & 0xFFFF).convert(index)) for read_slot in readers]
        with builder.when(is_filled):
            for out, value in zip(results, values, strict=True):
                builder.store(out.memory, out.place(tile.row, target), value.convert(out.memory.storage))
    return builder.finish(call.op, rows * tiles, _BLOCK)
