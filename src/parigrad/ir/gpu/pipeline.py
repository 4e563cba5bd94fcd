"""Streams tiles through a few stages of shared memory, fetching later ones while one is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from parigrad.ir.gpu.tiles import Tiles
from parigrad.ir.kernel import IntLike, Value


class Pipeline(NamedTuple):
    tiles: Tiles
    stages: int
    start: IntLike
    end: IntLike
    step: int
    load: Callable[[IntLike, IntLike], None]  # Starts the copies for a position, into a stage.

    def begin(self) -> None:
        """Starts to fetch the first tiles. The first batch of copies includes any that came before."""
        builder = self.tiles.builder
        for stage in range(self.stages - 1):
            first = builder.lift(self.start) + stage * self.step
            with builder.when(stage == 0 or first < self.end):
                self.load(first, stage)
            self.tiles.end_copies()

    def await_tile(self) -> None:
        self.tiles.await_copies(self.stages - 2)

    @contextmanager
    def turns(self) -> Iterator[tuple[Value, Value, Callable[[], None]]]:
        """Gives each tile's position and stage, and the function that fetches a later tile, to be called once."""
        builder, ahead = self.tiles.builder, self.stages - 1

        def fetch() -> None:
            with builder.when(first + ahead * self.step < self.end):
                self.load(first + ahead * self.step, stage.equals(0).select(ahead, stage - 1))
            self.tiles.end_copies()

        turn = builder.variable(builder.lift(0))
        with builder.loop(self.start, self.end, self.step) as first:
            stage = turn.get()
            turn.set(stage.equals(ahead).select(0, stage + 1))
            self.await_tile()
            yield first, stage, fetch
            self.tiles.await_products()

    def unrolled(self, use: Callable[[int], None]) -> None:
        """Calls `use` with each tile's stage. Without a loop, every address is a register plus a constant."""
        assert isinstance(self.start, int) and isinstance(self.end, int)
        positions = range(self.start, self.end, self.step)
        for turn in range(len(positions)):
            self.await_tile()
            use(turn % self.stages)
            if (later := turn + self.stages - 1) < len(positions):
                self.load(positions[later], later % self.stages)
            self.tiles.end_copies()
            self.tiles.await_products()
