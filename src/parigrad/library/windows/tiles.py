"""What kernels over windows share, in which a thread holds a tile of rows by columns by channels in registers.

Neighbouring tiles overlap, and the level-1 cache serves what they share, so there is no shared memory and no barrier.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from parigrad.core.dtypes import widened
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import constant_factor, divides, is_same
from parigrad.ir.indices import Index, coordinates
from parigrad.ir.kernel import Builder, IntLike, Kernel, Value
from parigrad.ir.low_precision import read
from parigrad.ir.tensors import Tensor
from parigrad.library.windows.stencils import Stencil, both

THREADS = 256
Place: TypeAlias = tuple[Value, Value | bool]  # Along one axis, and whether it is inside.


def read_channels(x: Tensor, axis: int, at: list[IntLike], lanes: int) -> Value:
    """Along an axis, from a multiple of `lanes`."""
    others = [stride for n, stride in enumerate(x.strides) if n != axis and not is_same(x.shape[n], 1)]
    align = constant_factor(lanes, x.layout.offset, *others) if is_same(x.strides[axis], 1) else 1
    return read(x.memory, x.place(*at), lanes, x.strides[axis], align)


def read_pixel(x: Tensor, leading: list[IntLike], row: Place, column: Place, lanes: int, fill: float = 0) -> Value:
    """Channels of [batch, channels, ..., rows, columns]. It loads without a branch, so that loads overlap."""
    if (inside := both(row[1], column[1])) is False:
        return x.builder.const(fill, widened(x.memory.dtype), lanes)
    places = [place if test is True else test.select(place, 0) for place, test in (row, column)]  # type: ignore[union-attr]
    value = read_channels(x, 1, [*leading, *places], lanes)
    return value if inside is True else inside.select(value, fill)


class RegisterTiles:
    """Tiles of results [batch, channels, rows, columns], which are stored channels last or first."""

    def __init__(
        self, builder: Builder, batch: int, channels: int, lanes: int, rows: Stencil, columns: Stencil, last: bool
    ) -> None:
        self.builder, self.rows, self.columns, self.lanes, self.channels_last = builder, rows, columns, lanes, last
        self.batch, self.vectors = batch, channels // lanes
        # A GPU's block takes a few channels of many rows, since rows share the most. A processor streams along rows.
        width = constant_factor(32, self.vectors) if last else 1
        self._width = self.vectors if last and (width < 8 or not builder.is_gpu) else width
        self._order = (0, 3, 1, 2, 4) if last and builder.is_gpu else range(5)
        self._extents = (batch, self.vectors // self._width, rows.tiles, columns.tiles, self._width)
        self._count = math.prod(self._extents)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Runs for this thread's tile, or on a processor, for each of the program's."""
        builder, first = self.builder, self.builder.program_id() * THREADS
        if builder.is_gpu:
            with builder.when(first + builder.thread() < self._count):
                self._locate(first + builder.thread())
                yield
        else:
            with builder.loop(first, (first + THREADS).minimum(self._count)) as number:
                self._locate(number)
                yield

    def _locate(self, number: Value) -> None:
        places = dict(zip(self._order, coordinates(number, [self._extents[axis] for axis in self._order]), strict=True))
        self.image, self.row, self.column = places[0], places[2], places[3]
        self.vector = places[1] * self._width + places[4]
        self.channel = self.vector * self.lanes

    def each(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(self.rows.size), range(self.columns.size))

    def store(self, tile: dict[tuple[int, int], Value], write: Callable[[Index, Value], None]) -> None:
        """Calls `write` with the flat index of each vector of results that exists."""
        rows, columns, lanes = self.rows, self.columns, self.lanes
        image, channel = Index.of(self.image, self.batch), Index.of(self.vector, self.vectors) * lanes
        channels, height, width = self.vectors * lanes, rows.results, columns.results
        run = 1 if self.channels_last else constant_factor(4, columns.size, width)
        for down, across in self.each():
            (row, has_row), (column, has_column) = rows.result(self.row, down), columns.result(self.column, across)
            if across % run or (exists := both(has_row, has_column)) is False:
                continue
            if divides(columns.size, width):
                at = Index.of(self.column, columns.tiles) * columns.size + across
            else:
                at = Index.of(self.column * (columns.size // run) + across // run if run > 1 else column, width // run)
                at = at * run
            with self.builder.when(exists):
                if self.channels_last:
                    pixel = (image * height + Index.of(row, height)) * width + at
                    write(pixel * channels + channel + Index.lane(lanes), tile[down, across])
                    continue
                for lane in range(lanes):
                    line = (image * channels + channel + lane) * height + Index.of(row, height)
                    values = [tile[down, across + step].shuffle([lane]) for step in range(run)]
                    write(line * width + at + Index.lane(run), self.builder.pack(values))

    def finish(self, name: str) -> Kernel:
        return self.builder.finish(name, ceil_div(self._count, THREADS), THREADS if self.builder.is_gpu else 1)
