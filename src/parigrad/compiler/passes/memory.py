"""Places every stored array: in the caller's buffers, over an input that is no longer needed, or in the arena."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from parigrad.compiler.passes.describe import Launch, Stored
from parigrad.compiler.plan import ALIGNMENT, ARENA, Address
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import constant_factor, hint, is_same, is_sized
from parigrad.ir.specs import Call
from parigrad.library.loop.lowering import REPEAT

_LARGEST_APART, _ALL_APART, _SHARE_APART = 1 << 21, 1 << 23, 1 / 6
_MAX_DEFERRED_BYTES = 1 << 22
_MIN_ROUNDED_FACTOR = 16 * ALIGNMENT  # Rounding it up wastes a sixteenth at most.


class _Arena:
    """Best-fit allocation, in which free neighbours are joined."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self.size, self._alignment = 0, alignment
        self._by_size: list[tuple[int, int]] = []  # Each free span's size and start, sorted.
        self._ends: dict[int, int] = {}  # By start.
        self._starts: dict[int, int] = {}  # By end.

    def take(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, self._alignment)
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        start = self._by_size[index][1] if index < len(self._by_size) else self._starts.get(self.size, self.size)
        end = self._remove(start) if start in self._ends else start
        if start + nbytes < end:
            self._add(start + nbytes, end)
        self.size = max(self.size, start + nbytes)
        return start

    def give(self, start: int, nbytes: int) -> None:
        end = start + round_up(nbytes, self._alignment)
        if end in self._ends:
            end = self._remove(end)
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        """Gives the end of the free span that began there."""
        end = self._ends.pop(start)
        del self._starts[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


def _in_units(nbytes: int) -> tuple[int, int]:
    """An aligned number of bytes, and the plain count of those that an array takes."""
    if not is_sized(nbytes):
        return ALIGNMENT, ceil_div(nbytes, ALIGNMENT)
    factor = constant_factor(nbytes)
    if factor % ALIGNMENT and factor < _MIN_ROUNDED_FACTOR:
        return round_up(nbytes, ALIGNMENT), 1
    return nbytes // factor * ALIGNMENT, ceil_div(factor, ALIGNMENT)


class _Arenas:
    """Arrays share memory only with those whose bytes are a constant multiple of their own."""

    size = 0

    def __init__(self) -> None:
        self.by_unit: dict[int, _Arena] = {}

    def take(self, nbytes: int) -> int:
        unit, count = _in_units(nbytes)
        return self.by_unit.setdefault(unit, _Arena(1)).take(count)

    def give(self, start: int, nbytes: int) -> None:
        unit, count = _in_units(nbytes)
        self.by_unit[unit].give(start, count)


def _last_readers(steps: Sequence[Sequence[Launch]]) -> dict[Stored, tuple[int, int]]:
    """For each array, the last step that reads it, and how many of that step's launches do."""
    last: dict[Stored, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for stored, count in Counter(stored for launch in step for stored in set(launch.inputs)).items():
            last[stored] = position, count
    return last


def _can_overwrite(
    old: Stored, new: Stored, launch: Launch, position: int, last: dict[Stored, tuple[int, int]]
) -> bool:
    if old not in launch.inputs:
        return last.get(old, (-1, 0))[0] < position
    same_elements = old.type.dtype.itemsize == new.type.dtype.itemsize and is_same(old.type.nbytes, new.type.nbytes)
    return last[old] == (position, 1) and old in launch.replaceable and same_elements


def _before_last_loop(steps: Sequence[Sequence[Launch]], replaces: dict[Stored, Stored]) -> set[Stored]:
    """A loop can be stopped only while the old state is whole. That is not worth a copy of large state."""
    specs = enumerate(step[0].spec for step in steps)
    end = max((number + 1 for number, spec in specs if isinstance(spec, Call) and spec.op == REPEAT.name), default=0)
    early = {stored for step in steps[:end] for launch in step for stored in launch.outputs if stored in replaces}
    return early if sum(hint(stored.type.nbytes) for stored in early) <= _MAX_DEFERRED_BYTES else set()


def blocked_updates(steps: Sequence[Sequence[Launch]], replaces: dict[Stored, Stored]) -> set[Stored]:
    """New state that is ready while the old is still needed, and so must be copied into place at the end."""
    last = _last_readers(steps)
    return _before_last_loop(steps, replaces) | {
        stored
        for position, step in enumerate(steps)
        for launch in step
        for stored in launch.outputs
        if stored in replaces and not _can_overwrite(replaces[stored], stored, launch, position, last)
    }


def _set_apart(
    steps: Sequence[Sequence[Launch]], fixed: dict[Stored, Address], budget: int, arena: _Arena
) -> dict[Stored, Address]:
    """Places for the smallest arrays alone. Shared ones would make independent steps wait for each other."""
    launches = [launch for step in steps for launch in step]
    # A call that lands on its input, as a scatter does, is spared a copy.
    landing = {x for y in launches if isinstance(y.spec, Call) and y.replaceable for x in (*y.replaceable, *y.outputs)}
    made = dict.fromkeys(x for launch in launches for x in launch.outputs if x not in fixed and x not in landing)
    addresses = {}
    for stored in sorted(made, key=lambda stored: stored.type.nbytes):
        size = round_up(stored.type.nbytes, ALIGNMENT)
        if size > _LARGEST_APART or arena.size + size > budget:
            break
        addresses[stored] = Address(ARENA, arena.take(size))
    return addresses


def place(
    steps: Sequence[Sequence[Launch]], fixed: dict[Stored, Address], side_by_side: bool
) -> tuple[dict[Stored, Address], int]:
    """Every array's address, and the size of the arena."""
    made = (stored for step in steps for launch in step for stored in launch.outputs)
    if is_sized(*[stored.type.nbytes for stored in made if stored not in fixed]):
        return _share_by_kind(steps, fixed)
    addresses, arena_bytes = _share(steps, fixed, _Arena())
    if not side_by_side:
        return addresses, arena_bytes
    needed = arena_bytes + sum({address: hint(stored.type.nbytes) for stored, address in fixed.items()}.values())
    arena, budget = _Arena(), min(_ALL_APART, int(needed * _SHARE_APART))
    return _share(steps, fixed | _set_apart(steps, fixed, budget, arena), arena)


def _share_by_kind(
    steps: Sequence[Sequence[Launch]], fixed: dict[Stored, Address]
) -> tuple[dict[Stored, Address], int]:
    """The arena has a part for each unit, so that one placement fits closely whatever values the sizes take."""
    arenas = _Arenas()
    addresses, _ = _share(steps, fixed, arenas)
    starts = list(itertools.accumulate([unit * arena.size for unit, arena in arenas.by_unit.items()], initial=0))
    parts = dict(zip(arenas.by_unit, starts, strict=False))
    for stored, (slot, place) in addresses.items():
        if stored not in fixed and slot == ARENA:
            unit, _ = _in_units(stored.type.nbytes)
            addresses[stored] = Address(ARENA, parts[unit] + place * unit)
    return addresses, starts[-1]


def _share(
    steps: Sequence[Sequence[Launch]], fixed: dict[Stored, Address], arena: _Arena | _Arenas
) -> tuple[dict[Stored, Address], int]:
    """Lets arrays that are never needed together have one place."""
    last = _last_readers(steps)
    addresses = dict(fixed)
    for position, step in enumerate(steps):
        touched = dict.fromkeys(stored for launch in step for stored in (*launch.inputs, *launch.outputs))
        ending = {
            stored: None for stored in touched if stored not in fixed and last.get(stored, (-1, 0))[0] <= position
        }
        for launch in step:
            for new in launch.outputs:
                if new in addresses:  # Fixed, or changed in place.
                    continue
                spare = (
                    x for x in launch.replaceable if x in ending and _can_overwrite(x, new, launch, position, last)
                )
                if (old := next(spare, None)) is not None:
                    addresses[new] = addresses[old]
                    del ending[old]
                else:
                    addresses[new] = Address(ARENA, arena.take(new.type.nbytes))
        for stored in ending:
            if stored.type.nbytes:
                arena.give(addresses[stored].offset, stored.type.nbytes)
    return addresses, arena.size
