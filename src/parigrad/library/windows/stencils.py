"""Which elements a tile of neighbouring results reads, so that a template can load each of them once."""

from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import is_at_least, is_same, is_sized
from parigrad.ir.kernel import Value
from parigrad.library.windows.op import Slide


def both(a: Value | bool, b: Value | bool) -> Value | bool:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b


def _inside(place: Value, least: int, most: int, extent: int) -> Value | bool:
    """Whether a place, which is known to lie from `least` to `most`, is within an axis."""
    if is_at_least(-1, most) or is_at_least(least, extent):
        return False
    return both(least >= 0 or place >= 0, is_at_least(extent - 1, most) or place < extent)


class Stencil:
    """Along one axis of `extent` elements, tiles of about `size` windows, or if `transposed`, of elements.

    `uses` has each source that a tile reads, as its offset from `step` times the tile's number, with the pairs of a
    result and a tap that need it. Offsets rise, so the order in which a result meets its taps is the same for any size.
    """

    def __init__(self, slide: Slide, extent: int, size: int, transposed: bool = False) -> None:
        self.slide, self.transposed = slide, transposed
        self.sources, self.results = (slide.windows, extent) if transposed else (extent, slide.windows)
        self.taps, stride, dilation, before = int(slide.taps), *map(int, slide[2:])
        self.size = round_up(size, stride) if transposed else size
        self.step = self.size // stride if transposed else size * stride
        self.tiles = ceil_div(self.results, self.size)
        uses: dict[int, list[tuple[int, int]]] = {}
        for result in range(self.size):
            for tap in range(self.taps):
                if not transposed:
                    uses.setdefault(result * stride + tap * dilation - before, []).append((result, tap))
                elif (place := result + before - tap * dilation) % stride == 0:
                    uses.setdefault(place // stride, []).append((result, tap))
        self.uses = dict(sorted(uses.items()))

    @staticmethod
    def even(slide: Slide, extent: int, most: int, transposed: bool = False) -> "Stencil":
        """The fewest equal tiles of `most` results at most, unless a transposed stride is longer."""
        results = extent if transposed else slide.windows
        most = max(most - most % slide.stride, 1) if transposed else most
        size = most if is_sized(results) else ceil_div(results, ceil_div(results, most))
        return Stencil(slide, extent, size, transposed)

    def needing(self, offset: int) -> list[int]:
        return [result for result, _ in self.uses[offset]]

    def source(self, tile: Value, offset: int) -> tuple[Value, Value | bool]:
        """Its place, and whether that is not padding."""
        place = tile * self.step + offset
        return place, _inside(place, offset, (self.tiles - 1) * self.step + offset, self.sources)

    def result(self, tile: Value, number: int) -> tuple[Value, Value | bool]:
        """Its place, and whether it exists: the last tile may reach past the end."""
        place = tile * self.size + number
        return place, number == 0 or _inside(place, number, (self.tiles - 1) * self.size + number, self.results)

    def through(self, result: Value, tap: Value) -> tuple[Value, Value]:
        """The source that a result reads through a tap, and whether there is one."""
        _, _, stride, dilation, before = self.slide
        if not self.transposed:
            place = result * stride + tap * dilation - before
            return place, (place >= 0) & (place < self.sources)
        place = result + before - tap * dilation
        inside = (place >= 0) & (place < self.sources * stride)
        return (place, inside) if is_same(stride, 1) else (place // stride, inside & (place % stride).equals(0))
