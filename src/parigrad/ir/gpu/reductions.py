"""Thread layouts for fused reductions on a GPU: of rows, of rows with sums down their columns, and of columns."""

import math
from collections.abc import Callable
from functools import partial

from parigrad.core.dtypes import DType
from parigrad.core.shapes import ceil_div
from parigrad.ir.combine import ROW_TOTALS, combine, fold_lanes
from parigrad.ir.gpu.hardware import VECTOR_BYTES, WARP, Gpu, across_threads, barrier, power_of_two_above
from parigrad.ir.indices import Index, divide
from parigrad.ir.kernel import Builder, Kernel, Memory, Value
from parigrad.ir.specs import REDUCTIONS, Fused, Space
from parigrad.ir.terms import Terms

BLOCK = 256
UNROLLED_TRIPS = 4  # A thread keeps this many vectors of a row in registers from pass to pass.
_ROW_TILE_TRIPS = 3  # Fewer, since the totals of its columns need registers too.
_COLUMN_THREADS = 8  # With 16 bytes each they read whole cache lines.
_ENOUGH_COLUMNS = 1 << 18  # With fewer, a thread for each vector would leave much of a GPU idle.
_MIN_PREFETCHED = 1 << 17  # Elements. Smaller arrays are likely to be in a cache.
_FEW_ROWS = 64
_FEW_ELEMENTS = 1 << 17  # They leave most of a GPU idle, so the time is that of one thread's work.
_MANY_ROWS, _HALF_A_CACHE = 256, 112 << 10  # Two for each multiprocessor, and half of its level-1 cache.
_EARLY_ELEMENTS = 1 << 21  # Twice as many slowed decoding, by delaying the reads of the kernels before.

Visit = Callable[[Index, Value | bool], None]


def reduction_kernel(terms: Terms, space: Space, gpu: Gpu) -> Kernel:
    if terms.spec.is_ordered:
        return _ordered_columns(terms, space) if space.inner > 1 else _OrderedRows(terms, space, gpu).side_by_side()
    if space.inner > 1:
        return _columns(terms, space)
    rows = _RowLayout(terms, space, gpu)
    return rows.in_row_tiles() if terms.spec.partial_column_sums else rows.side_by_side()


def widest_lanes(spec: Fused) -> int:
    """Enough that the narrowest array in memory moves in whole vectors. A scalar, such as a flag, does not count."""
    moved = [term for number, term in enumerate(spec.terms) if term.op == "load" or number in spec.outputs]
    arrays = [term for term in moved if term.size > 1] or moved
    return min(8, VECTOR_BYTES // min(term.dtype.itemsize for term in arrays))


def _share_out(
    builder: Builder, count: int, thread: Value, threads: int, visit: Visit, unrolled: int = UNROLLED_TRIPS
) -> None:
    """Visits the numbers below `count`, each on one thread. A thread past the end gets the last, marked not valid."""
    trips, left = divmod(count, threads)
    if trips <= unrolled:
        for trip in range(trips):
            visit(Index.of(thread, threads) + trip * threads, True)
    else:
        with builder.loop(0, trips, unroll=UNROLLED_TRIPS) as counter:
            visit(Index.of(counter, trips) * threads + Index.of(thread, threads), True)
    if left:
        visit(Index.of(thread.minimum(left - 1), left) + trips * threads, thread < left)


def clamped(number: Value, count: int, group: int) -> tuple[Index, Value | bool]:
    """A number that overshoots `count` by less than `group`, kept in range because barriers need every thread."""
    if count % group == 0:
        return Index.of(number, count), True
    return Index.of(number.minimum(count - 1), count), number < count


def both(a: Value | bool, b: Value | bool) -> Value | bool:
    return b if a is True else a if b is True else a & b  # type: ignore[operator]


def _accumulate(terms: Terms, phase: list[int], lanes: int, over: Callable[[Visit], None]) -> dict[int, Value]:
    """Each thread's own total for the reductions of a phase."""
    totals = {number: terms.builder.variable(terms.start(number, lanes)) for number in phase}

    def visit(index: Index, valid: Value | bool) -> None:
        for number, total in totals.items():
            value = terms.reduced_at(number, index)
            if isinstance(valid, Value):
                value = valid.select(value, terms.start(number, 1))
            total.set(combine(terms.spec.terms[number].op, total.get(), value))

    over(visit)
    return {number: total.get() for number, total in totals.items()}


class _RowLayout:
    """A power of two of threads take each row, and keep what they can of it in registers from pass to pass."""

    def __init__(self, terms: Terms, space: Space, gpu: Gpu) -> None:
        self.terms, self.builder, self.spec, self.gpu = terms, terms.builder, terms.spec, gpu
        self.rows, self.length, _ = space
        self.lanes, self.per_row = self._lanes_and_threads(gpu)
        self.vectors = self.length // self.lanes
        self.row_in_block, self.thread = divide(self.builder.thread(), self.per_row)
        # Totals of columns are variables, which a loop could not index.
        self.unrolled = self.vectors if self.spec.partial_column_sums else UNROLLED_TRIPS

    def _lanes_and_threads(self, gpu: Gpu) -> tuple[int, int]:
        lanes = math.gcd(widest_lanes(self.spec), self.length, self.spec.run_length())
        trips, most = _ROW_TILE_TRIPS if self.spec.partial_column_sums else UNROLLED_TRIPS, gpu.max_threads
        if self.spec.size <= _FEW_ELEMENTS and not self.spec.partial_column_sums:
            trips = 1
            while lanes > 1 and lanes * WARP > self.length:
                lanes //= 2
        vectors = self.length // lanes
        is_read_again = vectors > trips * most and not self.spec.partial_column_sums and len(self.spec.phases()) > 1
        # With single elements, each thread's chain of additions would outgrow what the checker allows for.
        fits_twice = lanes == widest_lanes(self.spec) and vectors * VECTOR_BYTES <= _HALF_A_CACHE
        if is_read_again and fits_twice and self.rows >= _MANY_ROWS:
            most = min(most, 2 * BLOCK)  # Two blocks then share a multiprocessor: one computes while the other reads.
        return lanes, min(power_of_two_above(max(min(vectors, WARP), ceil_div(vectors, trips))), most)

    def _over_columns(self, visit: Visit) -> None:
        def at_vector(vector: Index, valid: Value | bool) -> None:
            visit(vector * self.lanes + Index.lane(self.lanes), valid)

        _share_out(self.builder, self.vectors, self.thread, self.per_row, at_vector, self.unrolled)

    def _over_row(self, row: Index, visit: Visit) -> None:
        self._over_columns(lambda columns, valid: visit(row * self.length + columns, valid))

    def _compute(self, row: Index, numbers: list[int]) -> None:
        """Puts loads in flight before a store or a barrier, which the compiler cannot move them past."""

        def compute(index: Index, valid: Value | bool) -> None:
            for number in numbers:
                self.terms.at(number, index)

        if self.vectors <= self.unrolled * self.per_row:
            self._over_row(row, compute)

    def _reduce(self, row: Index, threads: int, trip: Value | None = None) -> None:
        """Odd and even trips of a loop use different shared memory, so that none writes what the last still reads."""
        terms, builder, warps = self.terms, self.builder, self.per_row // WARP
        for phase in self.spec.phases():
            joins = {number: partial(combine, self.spec.terms[number].op) for number in phase}
            totals = {
                number: across_threads(fold_lanes(how, total), joins[number], 1, min(self.per_row, WARP))
                for number, total in _accumulate(terms, phase, self.lanes, partial(self._over_row, row)).items()
                for how in [self.spec.terms[number].op]
            }
            if warps > 1:
                slots = threads // WARP
                first, count = (0, slots) if trip is None else ((trip & 1) * slots, 2 * slots)
                shared = {number: builder.shared_memory(total.dtype, count) for number, total in totals.items()}
                warp, place = divide(builder.thread(), WARP)
                with builder.when(place.equals(0)):
                    for number, total in totals.items():
                        builder.store(shared[number], warp + first, total)
                barrier(builder)
                for number, memory in shared.items():
                    part = builder.load(memory, self.row_in_block * warps + (place & (warps - 1)) + first)
                    totals[number] = across_threads(part, joins[number], 1, warps)
            terms.given |= totals

    def _store(self, row: Index, exists: Value | bool) -> None:
        terms, full = self.terms, self.terms.outputs_of_size(self.spec.size)
        if per_row_outputs := terms.outputs_of_size(self.rows):
            terms.store(per_row_outputs, row, both(exists, self.thread.equals(0)))
        if full:
            self._compute(row, full)
            self._over_row(row, lambda index, valid: terms.store(full, index, both(exists, valid)))

    def _large_inputs(self) -> list[Memory]:
        """Those for which hints to the cache pay."""
        if not self.gpu.has_dependent_launch or self.spec.size < _MIN_PREFETCHED:
            return []
        loaded = [self.terms.inputs[x.attr] for x in self.spec.terms if x.op == "load" and x.size == self.spec.size]
        return [x for x in loaded if (nbytes := self.length * x.dtype.itemsize) >= 1024 and nbytes % VECTOR_BYTES == 0]

    def _prefetch(self, row: Index, wanted: Value) -> None:
        """Brings a row of each large input to the level-2 cache."""
        for memory in self._large_inputs():
            operands = (row * self.length).emit(self.builder), wanted & self.thread.equals(0)
            self.builder.emit("prefetch", operands, attr=(memory, self.length))

    def _needing_no_reduction(self) -> list[int]:
        """The last such terms on each way to the outputs, element for element."""
        terms = self.spec.terms
        is_late: list[bool] = []
        for term in terms:
            is_late.append(term.op in REDUCTIONS or any(is_late[arg] for arg in term.args))
        wanted = set(self.terms.outputs_of_size(self.spec.size))
        for number in reversed(range(len(terms))):
            if number in wanted and is_late[number] and terms[number].op not in (*REDUCTIONS, "view", "take", "concat"):
                wanted.update(terms[number].args)
        return sorted(number for number in wanted if not is_late[number])

    def side_by_side(self) -> Kernel:
        threads = max(self.per_row, WARP, min(BLOCK // 2, power_of_two_above(self.rows) * self.per_row))
        at_once = threads // self.per_row
        row, exists = clamped(self.builder.program_id() * at_once + self.row_in_block, self.rows, at_once)
        if only_reduces := not self.terms.outputs_of_size(self.spec.size):
            # The first blocks start while earlier kernels still run, and can fetch meanwhile, as weights in decoding.
            self._prefetch(row, self.builder.program_id() < _EARLY_ELEMENTS // (at_once * self.length))
        if self.rows <= _FEW_ROWS:  # Nothing else hides the wait for a norm's weights.
            self._compute(row, self._needing_no_reduction())
        self._reduce(row, threads)
        self._store(row, exists)
        # Or else weights would push the code and the small arrays of other kernels out of the cache.
        streamed = self._large_inputs() if only_reduces and len(self.spec.phases()) == 1 else []
        return self.builder.finish("rows", ceil_div(self.rows, at_once), threads, streamed=streamed)

    def in_row_tiles(self) -> Kernel:
        """A block walks down a tile of rows, and each thread keeps the totals of its own columns."""
        terms, builder, spec = self.terms, self.builder, self.spec
        row_tile = spec.terms[spec.partial_column_sums[0]].attr
        at_once = math.gcd(row_tile, max(1, BLOCK // self.per_row))
        threads = at_once * self.per_row
        assert threads >= WARP
        owned: list[tuple[Index, Value | bool]] = []
        self._over_columns(lambda columns, valid: owned.append((columns, valid)))
        totals = [
            (number, columns, valid, builder.variable(builder.const(0, spec.terms[number].dtype, self.lanes)))
            for number in spec.partial_column_sums
            for columns, valid in owned
        ]
        with builder.loop(0, row_tile // at_once) as trip:
            row, exists = clamped(
                builder.program_id() * row_tile + trip * at_once + self.row_in_block, self.rows, row_tile
            )
            self._compute(row, [n for n, term in enumerate(spec.terms) if term.op == "load" and term.size == spec.size])
            following = (builder.program_id() * row_tile + (trip + 1) * at_once + self.row_in_block).minimum(
                self.rows - 1
            )
            self._prefetch(Index.of(following, self.rows), trip + 1 < row_tile // at_once)
            self._reduce(row, threads, trip)
            for number, columns, _, total in totals:
                value = terms.reduced_at(number, row * self.length + columns)
                total.set(combine("sum", total.get(), exists.select(value, 0) if isinstance(exists, Value) else value))
            self._store(row, exists)
        reducer = BlockReducer(builder, threads, self.per_row, self.lanes)
        for number, columns, valid, total in totals:
            summed = reducer.fold("sum", total.get())
            with builder.when(both(valid, self.row_in_block.equals(0))):
                place = builder.program_id() * self.length + columns.first_lane().emit(builder)
                builder.store(terms.outputs[number], place, summed, align=self.lanes)
        return builder.finish("row_tiles", ceil_div(self.rows, row_tile), threads)


class _OrderedRows(_RowLayout):
    """Each of a row's totals has a thread. A short row leaves out those that would stay at the identity."""

    def _lanes_and_threads(self, gpu: Gpu) -> tuple[int, int]:
        return 1, min(ROW_TOTALS, power_of_two_above(self.length))

    def _reduce(self, row: Index, threads: int, trip: Value | None = None) -> None:
        for phase in self.spec.phases():
            for number, total in _accumulate(self.terms, phase, 1, partial(self._over_row, row)).items():
                half = self.per_row
                while half := half // 2:
                    other = self.builder.emit("warp_shuffle", (total,), total.dtype, 1, half)
                    is_low = (self.thread & half).equals(0)  # Between two zeros, an extreme takes the second.
                    total = combine(
                        self.spec.terms[number].op, is_low.select(total, other), is_low.select(other, total)
                    )
                self.terms.given[number] = total


def _ordered_columns(terms: Terms, space: Space) -> Kernel:
    """Each thread walks down the whole of its own columns."""
    builder, (outer, length, inner), (phase,) = terms.builder, space, terms.spec.phases()
    lanes = math.gcd(widest_lanes(terms.spec), inner) if outer * inner >= _ENOUGH_COLUMNS else 1
    vectors, threads = outer * inner // lanes, BLOCK // 2
    vector, exists = clamped(builder.program_id() * threads + builder.thread(), vectors, threads)
    outer_index, column = (vector * lanes + Index.lane(lanes)).divmod(inner)

    def over_column(visit: Visit) -> None:
        with builder.loop(0, length, unroll=2 * UNROLLED_TRIPS) as row:
            visit((outer_index * length + Index.of(row, length)) * inner + column, True)

    terms.given |= _accumulate(terms, phase, lanes, over_column)
    terms.store(terms.outputs, vector * lanes + Index.lane(lanes), exists)
    return builder.finish("columns", ceil_div(vectors, threads), threads)


class BlockReducer:
    """Combines a vector from each thread of a block with those of the threads a multiple of `across` away."""

    def __init__(self, builder: Builder, threads: int, across: int, lanes: int) -> None:
        self.builder, self.across, self.lanes = builder, across, lanes
        self.parts = threads // max(across, WARP)
        self.shared: dict[DType, Memory] = {}

    def fold(self, how: str, value: Value) -> Value:
        """The result is right in the first `across` threads."""
        builder, across, lanes = self.builder, self.across, self.lanes
        value = across_threads(value, partial(combine, how), across, WARP)
        if self.parts == 1:
            return value
        if value.dtype in self.shared:
            barrier(builder)
        else:
            self.shared[value.dtype] = builder.shared_memory(value.dtype, self.parts * across * lanes)
        memory, result = self.shared[value.dtype], builder.variable(value)
        part, place = divide(builder.thread(), max(across, WARP))
        with builder.when(place < across):
            builder.store(memory, (part * across + place) * lanes, value, align=lanes)
        barrier(builder)
        with builder.when(builder.thread() < across):
            for other in range(1, self.parts):
                value = combine(how, value, builder.load(memory, (other * across + place) * lanes, lanes, align=lanes))
            result.set(value)
        return result.get()


def _columns(terms: Terms, space: Space) -> Kernel:
    builder, spec = terms.builder, terms.spec
    outer, length, inner = space
    (phase,) = spec.phases()
    lanes = math.gcd(widest_lanes(spec), inner)
    vectors = outer * inner // lanes
    down = min(BLOCK // _COLUMN_THREADS, power_of_two_above(ceil_div(length, UNROLLED_TRIPS)))
    across = BLOCK // down
    thread_down, thread_across = divide(builder.thread(), across)
    vector, exists = clamped(builder.program_id() * across + thread_across, vectors, across)
    outer_index, column = (vector * lanes + Index.lane(lanes)).divmod(inner)

    def over_column(visit: Visit) -> None:
        _share_out(
            builder, length, thread_down, down, lambda row, ok: visit((outer_index * length + row) * inner + column, ok)
        )

    reducer = BlockReducer(builder, BLOCK, across, lanes)
    for number, total in _accumulate(terms, phase, lanes, over_column).items():
        terms.given[number] = reducer.fold(spec.terms[number].op, total)
    with builder.when(both(exists, thread_down.equals(0))):
        terms.store(terms.outputs, vector * lanes + Index.lane(lanes))
    return builder.finish("columns", ceil_div(vectors, across), BLOCK)
