"""RWKV-7's recurrence on a GPU. States stay in registers, and each step's factors come from shared memory."""

import operator
from collections.abc import Callable
from functools import partial, reduce

from parigrad.core.dtypes import float32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.ir.gpu.hardware import WARP, Gpu, across_threads, barrier, power_of_two_above
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.ir.tensors import Tensor
from parigrad.library.impl import define_impl
from parigrad.library.wkv.common import SHARE_LANES, Columns, Sweep, advanced, pulled_back, read_along, shares_per_row

WIDEST_HEAD = 256  # Each column takes a thread of one block.
_LANES = SHARE_LANES
_ROWS = 2  # Of a thread in a sweep. With one, reading the factors would take longer than the arithmetic.
_BLOCK = 128  # Small, so that a few heads fill the multiprocessors evenly.
_TILE_ELEMENTS = 512  # Of each factor, staged between two barriers.
_ROWS_AHEAD = 4


def padded_width(width: int) -> int:
    return round_up(width, _LANES * shares_per_row(width))


def longest_chunk(width: int, gpu: Gpu) -> int:
    """The power of two of steps whose four values for each row fit in shared memory."""
    return 1 << (gpu.shared_bytes // (width * 4 * float32.itemsize)).bit_length() - 1


def _dot(row: list[Value], probe: list[Value]) -> Value:
    """A thread's share, in two chains. In exact mode a processor follows this order."""
    halves = [[x.shuffle([at, at + 1]) for x in vectors for at in range(0, _LANES, 2)] for vectors in (row, probe)]
    (x, y), *others = zip(*halves, strict=True)
    total = reduce(lambda total, pair: x.builder.fma(*pair, total), others, x * y)
    return total.shuffle([0]) + total.shuffle([1])


def sweep_kernel(call: Call, gpu: Gpu) -> Kernel:
    """A block takes some rows of a head. While it walks a tile of steps, the next tile is on its way to registers."""
    width = call.operands[0].shape[3]
    per_row = shares_per_row(width)
    threads = next((n for n in (_BLOCK, _BLOCK // 2) if width % (n // per_row * _ROWS) == 0), WARP)
    block_rows = threads // per_row * _ROWS
    sweep = Sweep(builder := gpu.builder(call), call, width // block_rows)
    tile = min(sweep.chunk, _TILE_ELEMENTS // power_of_two_above(width))
    group, member = divide(builder.thread(), per_row)
    first_row = sweep.part * block_rows + group * _ROWS
    # Interleaved, so that the threads of a row read different banks.
    columns = [member * _LANES + at for at in range(0, width, per_row * _LANES)]
    factors = [builder.shared_memory(float32, tile * width) for _ in sweep.factors]
    values = builder.shared_memory(float32, tile * block_rows)

    def fetch(tensor: Tensor, memory: Memory, start: Value, trip: int) -> Callable[[], None]:
        """Starts a load, and gives the function that puts it in shared memory."""
        span, lanes, offset = (block_rows, _ROWS, sweep.part * block_rows) if memory is values else (width, _LANES, 0)
        place = (builder.thread() + trip * threads) * lanes
        step, column = divide(place.minimum(tile * span - lanes), span)
        time = sweep.time(tensor, start + step)
        fetched = sweep.fetch(tensor, time, offset + column, lanes)

        def put() -> None:
            with builder.when((trip + 1) * threads * lanes <= tile * span or place < tile * span):
                builder.store(memory, place, sweep.value(tensor, time, fetched), align=lanes)

        return put

    def fetch_tile(start: Value) -> list[Callable[[], None]]:
        trips = range(ceil_div(tile * width, threads * _LANES))
        puts = [fetch(*pair, start, trip) for pair in zip(sweep.factors, factors, strict=True) for trip in trips]
        return puts + [fetch(sweep.v, values, start, trip) for trip in range(ceil_div(tile, per_row))]

    def write_state(memory: Memory, place: Callable[[Value, Value], Value]) -> None:
        for n, row in enumerate(state):
            for column, held in zip(columns, row, strict=True):
                builder.store(memory, place(first_row + n, column), held.get(), align=_LANES)

    head = sweep.example, sweep.head
    state = [
        [builder.variable(read_along(sweep.first, *head, first_row + n, column, lanes=_LANES)) for column in columns]
        for n in range(_ROWS)
    ]
    carried = builder.variable(builder.const(0, float32, _ROWS))
    with builder.loop(-2 * tile, sweep.chunks * sweep.chunk, tile) as start:
        puts = fetch_tile(start + tile)
        if sweep.kept is not None:
            with builder.when((start >= 0) & (start & (sweep.chunk - 1)).equals(0)):
                write_state(sweep.kept.memory, partial(sweep.kept_place, start))
        with builder.when(start >= -tile), builder.loop(0, tile, unroll=min(tile, 4)) as step:
            decay, b, k, *probes = (
                [builder.load(memory, step * width + column, _LANES, align=_LANES) for column in columns]
                for memory in factors
            )
            v, recalled = builder.load(values, step * block_rows + group * _ROWS, _ROWS, align=_ROWS), carried.get()
            for n, row in enumerate(state):
                for held, *own in zip(row, decay, b, k, strict=True):
                    held.set(advanced(held.get(), recalled.shuffle([n]), v.shuffle([n]), *own))
            shares = [_dot([held.get() for held in row], probe) for probe in probes for row in state]
            sums = across_threads(builder.pack(shares), operator.add, 1, per_row)
            carried.set(sums.shuffle(range(_ROWS)))
            for n, output in enumerate(sweep.outputs):
                if output is not None:
                    total = sums.shuffle(range(n * _ROWS, (n + 1) * _ROWS))
                    sweep.write(output, sweep.time(output, start + step), first_row, total, member.equals(0))
        barrier(builder)
        for put in puts:
            put()
        barrier(builder)
    write_state(sweep.last.memory, partial(sweep.last.place, *head))
    return builder.finish("wkv_sweep", sweep.programs, threads)


def columns_kernel(call: Call, gpu: Gpu) -> Kernel:
    """A block is a chunk, and a thread a column. It takes one element at a time through all the steps and back."""
    part = Columns(builder := gpu.builder(call), call)
    width, steps, column = part.width, range(part.chunk), builder.thread()
    count, zero = len(part.by_row), builder.const(0, float32)
    for kept in part.kept if gpu.has_dependent_launch else ():
        operands = kept.place(part.example, part.head, part.part), column.equals(0)
        builder.emit("prefetch", operands, attr=(kept.memory, width * width))
    shared = builder.shared_memory(float32, part.chunk * width * count)
    with builder.loop(0, part.chunk, unroll=part.chunk) as time:
        own = builder.pack([part.read(tensor, part.start + time, column) for tensor in part.by_row])
        builder.store(shared, (time * width + column) * count, own, align=count)
    decay, b, k, a, r = ([part.read(tensor, part.start + step, column) for step in steps] for tensor in part.by_column)
    r[-1] = zero
    totals = [[builder.variable(zero) for _ in part.results] for _ in steps]

    def read_kept(first: Value | int) -> list[Value]:
        rows = [part.read_kept(first + n, column) for n in range(_ROWS_AHEAD)]
        return [builder.pack(values) for values in zip(*rows, strict=True)]

    def by_row(step: int, row: Value, lanes: int) -> list[Value]:
        vector = builder.load(shared, row * count + step * width * count, lanes, align=count)
        return [vector.shuffle([lane]) for lane in range(lanes)]

    queues = [builder.variable(vector) for vector in read_kept(0)]
    barrier(builder)
    with builder.loop(0, width, _ROWS_AHEAD) as first:
        coming = read_kept((first + _ROWS_AHEAD).minimum(width - _ROWS_AHEAD))
        with builder.loop(first, first + _ROWS_AHEAD, unroll=_ROWS_AHEAD) as row:
            state, grad = (queue.get().shuffle([0]) for queue in queues)
            for queue in queues:  # Registers cannot be indexed, so the next row moves to the front.
                queue.set(queue.get().shuffle([*range(1, _ROWS_AHEAD), 0]))
            states = [state]
            for step in steps:
                recalled, v = by_row(step, row, 2)
                states.append(advanced(states[-1], recalled, v, decay[step], b[step], k[step]))
            for step in reversed(steps):
                factors = decay[step], a[step], r[step]
                grad = pulled_back(grad, states[step : step + 2], by_row(step, row, count), factors, totals[step])
        for queue, vector in zip(queues, coming, strict=True):
            queue.set(vector)
    for step in steps:
        part.write_gradients(step, column, decay[step], [total.get() for total in totals[step]])
    return builder.finish("wkv_columns", part.programs, width)


define_impl("wkv_sweep", "gpu", sweep_kernel)
define_impl("wkv_columns", "gpu", columns_kernel)
