"""Tiles on Hopper's tensor cores, which a warpgroup of four warps drives together. They multiply while it goes on.

- wgmma: starts `totals += left @ right` for the warpgroup's 64 rows. Its operands are where `right` starts in
  shared memory, then `left`, as words in registers or as a place in shared memory, then the variables of the totals.
- await_products: waits until only so many of those still run. Its operands are the totals that are then ready.
"""

from typing import Any, NamedTuple

from parigrad.core.dtypes import DType
from parigrad.core.shapes import round_up
from parigrad.ir.gpu.hardware import WARP, Gpu, barrier
from parigrad.ir.gpu.tiles import ROWS, Fragments, SharedTile, TensorCoreTiles
from parigrad.ir.indices import divide
from parigrad.ir.kernel import Builder, IntLike, Memory, Value

WARPGROUP = 4 * WARP
PANEL = 64  # Columns, which are 128 bytes.
PATTERN_BYTES = 1024  # The hardware takes the pattern of a tile from its addresses, which repeats after this.


class PanelTile(SharedTile):
    """Panel after panel. Row r holds its vector v at v ^ (r % 8), which spreads a column over all banks."""

    def place(self, row: IntLike, column: IntLike) -> Any:
        panel, within = divide(column, PANEL) if isinstance(column, Value) else divmod(column, PANEL)
        return self.start + panel * (self.rows * PANEL) + row * PANEL + (((row & 7) << 3) ^ within)  # type: ignore[operator]


class WgmmaProduct(NamedTuple):
    dtype: DType
    depth: int
    right: Memory
    right_rows: int
    transposed: bool
    left: Memory | None  # If it is in shared memory.
    left_rows: int
    adds: bool  # Or else it replaces the totals.


class WgmmaTiles(TensorCoreTiles):
    def __init__(self, builder: Builder, gpu: Gpu, dtype: DType, warps: int) -> None:
        super().__init__(builder, gpu, dtype, warps, 1)
        self._running: list[list[Value]] = []

    def shared(self, rows: int, width: int, stages: int = 1) -> SharedTile:
        """Products read only the width, which may end inside the last panel."""
        assert rows % 8 == 0
        stride = round_up(width, PANEL)
        memory = self.builder.shared_memory(self.dtype, stages * rows * stride, PATTERN_BYTES)
        return PanelTile(memory, rows, round_up(width, ROWS), stride)

    def await_copies(self, pending: int | None = None) -> None:
        self.builder.emit("await_copies", attr=pending)
        self.builder.emit("show_to_tensor_cores")
        barrier(self.builder)

    def left_of_tile(self, tile: SharedTile) -> Any:
        """It stays in shared memory.

        In registers it would have to outlive a loop, and CUDA 13.0 wrongly reuses those.
        """
        return tile

    def multiply(self, totals: Fragments, left: Any, right: SharedTile, transposed: bool, adds: bool = True) -> None:
        builder, (variables,) = self.builder, totals
        if isinstance(left, SharedTile):
            first_row = (
                divide(builder.thread(), WARPGROUP)[0] * (4 * ROWS) if self.threads > WARPGROUP else builder.lift(0)
            )
            operands, depth, in_shared_memory = [first_row * PANEL + left.start], left.width, (left.memory, left.rows)
        else:
            operands, depth, in_shared_memory = left[0], ROWS * len(left[0]), (None, 0)  # type: ignore[assignment]
        attr = WgmmaProduct(self.dtype, depth, right.memory, right.rows, transposed, *in_shared_memory, adds)
        builder.emit("wgmma", (builder.lift(right.start), *operands, *variables), attr=attr)
        self._running.append(variables)

    def product(self, left: Any, right: SharedTile) -> Fragments:
        self.multiply(totals := self.zeros(right.rows), left, right, transposed=True, adds=False)
        return totals

    def await_products(self, pending: int = 0) -> None:
        count = len(self._running) - pending
        ready, self._running = self._running[:count], self._running[count:]
        self.builder.emit("await_products", tuple(x for variables in ready for x in variables), attr=pending)
