"""Finds the rows that a column reduction takes in, for whole axes and for their chunks."""

from parigrad.core.sizes import is_sized
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Builder, IntLike, Value
from parigrad.ir.specs import AnySpace, Space


class Column:
    """The rows of a space that have one outer index. `length` is a value if it is known only as the kernel runs."""

    def __init__(self, builder: Builder, space: AnySpace, outer: Index) -> None:
        self.length: IntLike
        if isinstance(space, Space):
            self._axis, self._extent, self._first = outer, space.length, builder.lift(0)
            self.length = builder.lift(space.length) if is_sized(space.length) else space.length
        else:
            self._axis, chunk = outer.divmod(space.chunks)
            self._extent, self._first = space.extent, chunk.emit(builder) * space.length
            self.length = (space.extent - self._first).minimum(space.length)

    def row(self, number: Value, count: int = 1) -> Index:
        """Among all rows of the space, the first of `count` that all exist."""
        return self._axis * self._extent + Index.of(self._first + number, self._extent - count + 1)
