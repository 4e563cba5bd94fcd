"""A pass of a Fourier transform on a GPU. A block takes a few columns through all of their stages.

In a stage each thread transforms some points in its registers; between stages they cross in shared memory. Roots of
unity are computed, not read, because arithmetic is what these kernels have to spare.
"""

from parigrad.core.dtypes import DType, float32
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import divides, is_sized
from parigrad.ir.gpu.hardware import WARP, Gpu, barrier
from parigrad.ir.indices import coordinates, divide
from parigrad.ir.kernel import Kernel, Memory, Value
from parigrad.ir.specs import Call
from parigrad.library.fft.common import Complex, even_factors, root, transform
from parigrad.library.impl import define_impl

_MAX_BLOCK_BYTES = 1 << 16  # Of points. Half of a multiprocessor's registers then hold them.
_THREADS, _MAX_THREADS = 256, 512
_MIN_COLUMNS, _COLUMNS = 8, 16  # Side by side in memory, so that a block reads whole sectors.
_MAX_RADIX = 16  # Twice this where it saves the longest rows a stage.


def _power_of_two_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def longest_row(gpu: Gpu, dtype: DType) -> int:
    """The points that one block can hold, which leaves room for padding."""
    return _power_of_two_below(min(_MAX_BLOCK_BYTES, gpu.shared_bytes * 2 // 3)) // (2 * dtype.itemsize)


def longest_pass(gpu: Gpu, dtype: DType) -> int:
    return longest_row(gpu, dtype) // _MIN_COLUMNS


def _twiddled(results: list[Complex], m: Value, length: int) -> list[Complex]:
    """Result k times the root m * k / length. That is a product of the roots for the bits of k."""
    roots: dict[int, Complex] = {}
    for k in range(1, len(results)):
        top = _power_of_two_below(k)
        roots[k] = root(m * k, length, results[0].real.dtype) if k == top else roots[top] * roots[k - top]
    return [value * roots[k] if k else value for k, value in enumerate(results)]


def _padding(radix: int) -> int:
    """After each run of this many results of a first stage, so that its threads write to different banks."""
    return int(radix % 8 == 0)


class _FftBlock:
    def __init__(self, call: Call, gpu: Gpu) -> None:
        self.call, self.builder, self.dtype = call, gpu.builder(call), call.results[0].dtype
        self.source, self.target = (self.builder.argument(self.dtype) for _ in range(2))
        outer, length, self.rest, self.done, _ = call.operands[0].shape
        self.length, self.grid, self.all_columns = length, (outer, self.rest, self.done), outer * self.rest * self.done
        self.radices = even_factors(length, _MAX_RADIX * (2 if length > _MAX_RADIX**3 else 1))
        wanted = max(_THREADS * self.radices[0] // length, _COLUMNS if self.rest * self.done > 1 else 1)
        wanted = wanted if is_sized(self.all_columns) else min(wanted, self.all_columns)
        self.columns = _power_of_two_below(min(wanted, longest_row(gpu, self.dtype) // length))
        self.is_ragged = not divides(self.columns, self.all_columns)
        threads = round_up(self.columns * length // self.radices[0], WARP)
        self.threads = min(threads, gpu.max_threads, _MAX_THREADS if self.dtype is float32 else _THREADS)
        self.pitch = (length + length // self.radices[0] * _padding(self.radices[0])) | 1
        self.shared = self.builder.shared_memory(self.dtype, 2 * self.columns * self.pitch * (len(self.radices) > 1))

    def _load(self, memory: Memory, place: Value) -> Complex:
        pair = self.builder.load(memory, place, 2, align=2)
        return Complex(pair.shuffle([0]), pair.shuffle([1]))

    def _store(self, memory: Memory, place: Value, value: Complex) -> None:
        self.builder.store(memory, place, self.builder.pack([value.real, value.imag]), align=2)

    def _shares(self, stage: int) -> list[tuple[Value, Value, Value | bool]]:
        """The column and the number of each small transform of this thread, and whether it exists."""
        count = self.length // self.radices[stage]
        shares: list[tuple[Value, Value, Value | bool]] = []
        # Neighbouring threads take neighbouring columns where those are neighbours in the memory that they touch.
        across = self.done > 1 or (stage == 0 and self.rest > 1)
        total = count * self.columns
        for first in range(0, total, self.threads):
            number = self.builder.thread() + first
            exists = first + self.threads <= total or number < total
            number = number if exists is True else number.minimum(total - 1)
            column, within = divide(number, self.columns)[::-1] if across else divide(number, count)
            shares.append((column, within, exists))
        return shares

    def _origin(self, column: Value) -> tuple[Value, Value, Value]:
        """Where a column's outer slice starts, and its coordinates there. Those past the end repeat the last."""
        number = self.builder.program_id() * self.columns + column
        number = number.minimum(self.all_columns - 1) if self.is_ragged else number
        outer_index, m, s = coordinates(number, self.grid)
        return outer_index * (self.length * self.rest * self.done), m, s

    def _read(self, stage: int, column: Value, within: Value) -> list[Complex]:
        radix = self.radices[stage]
        step = self.length // radix
        if stage == 0:
            (start, m, s), stride = self._origin(column), self.rest * self.done
            place = (start + m * self.done + s + within * stride) * 2
            points = [self._load(self.source, place + 2 * j * step * stride) for j in range(radix)]
            return [point.swapped(self.call.attr("inverse")) for point in points]
        if stage == 1 and _padding(run := self.radices[0]):
            within, step = within + divide(within, run)[0], step + step // run
        return [self._load(self.shared, (column * self.pitch + within) * 2 + 2 * j * step) for j in range(radix)]

    def _finish(self, column: Value, within: Value, results: list[Complex], exists: Value | bool) -> None:
        (start, m, s), step = self._origin(column), self.length // len(results)
        place = (start + (m * self.length + within) * self.done + s) * 2
        if self.is_ragged:
            exists = (self.builder.program_id() * self.columns + column < self.all_columns) & exists
        if self.rest > 1:
            first = root(m * within, self.length * self.rest, self.dtype)
            results = [value * first for value in _twiddled(results, m, len(results) * self.rest)]
        with self.builder.when(exists):
            for k, value in enumerate(results):
                value = value.scaled(self.call.attr("scale")).swapped(self.call.attr("inverse"))
                self._store(self.target, place + 2 * k * step * self.done, value)

    def emit(self) -> None:
        builder, done = self.builder, 1
        for stage, radix in enumerate(self.radices):
            shares, is_last = self._shares(stage), stage == len(self.radices) - 1
            held = [self._read(stage, column, within) for column, within, _ in shares]
            if stage and not is_last:
                barrier(builder)  # All have read before any overwrites.
            for (column, within, exists), points in zip(shares, held, strict=True):
                if is_last:
                    self._finish(column, within, transform(points), exists)
                    continue
                m, s = divide(within, done)
                place = (column * self.pitch + m * (radix * done + (stage == 0) * _padding(radix)) + s) * 2
                results = _twiddled(transform(points), m, self.length // done)
                with builder.when(exists):
                    for k, value in enumerate(results):
                        self._store(self.shared, place + 2 * k * done, value)
            if not is_last:
                barrier(builder)
            done *= radix


def fft_kernel(call: Call, gpu: Gpu) -> Kernel:
    block = _FftBlock(call, gpu)
    block.emit()
    return block.builder.finish("fft", ceil_div(block.all_columns, block.columns), block.threads)


define_impl("fft_pass", "gpu", fft_kernel)
