"""AMX: eight tile registers, each a square of 16 by 16 words, and their products."""

from collections.abc import Iterator
from contextlib import contextmanager

from parigrad.core.dtypes import uint8
from parigrad.ir.kernel import Builder, Memory, Value

SIDE = 16
# Palette 1, then the bytes in a row of each tile as 16-bit numbers, then the rows of each.
SHAPES = bytes([1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8])


@contextmanager
def configured(builder: Builder) -> Iterator[None]:
    """Another library may shape the tiles differently on the same thread, so each program does it anew."""
    memory = builder.shared_memory(uint8, len(SHAPES))
    builder.store(memory, 0, builder.pack([builder.const(byte, uint8) for byte in SHAPES]))
    builder.emit("amx_configure", (builder.lift(0),), attr=(memory,))
    yield
    builder.emit("amx_release", attr=())


def move(op: str, tile: int, memory: Memory, place: Value, pitch: int = SIDE) -> None:
    """Loads or stores a tile whose rows are `pitch` words apart."""
    place.builder.emit(op, (place, place.builder.lift(4 * pitch)), attr=(tile, memory))
