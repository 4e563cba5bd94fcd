"""Which steps of a plan must wait for which, so that a CUDA graph can run the others side by side."""

from collections.abc import Sequence

from parigrad.compiler.plan import Region, Step


def dependencies(steps: Sequence[Step], exclusive: Sequence[bool]) -> list[list[int]]:
    """For each step, the fewest earlier ones whose end orders all its memory accesses. `exclusive` steps take turns."""

    # Memory is cut at every region's ends, so that each piece has one last writer.
    regions = {region for step in steps for each in step.arguments for region in each}
    cuts = sorted({(slot, offset + end) for (slot, offset), nbytes in regions for end in (0, nbytes)})
    numbers = {cut: number for number, cut in enumerate(cuts)}

    def pieces(touched: list[Region]) -> set[int]:
        found: set[int] = set()
        for (slot, offset), nbytes in touched:
            found.update(range(numbers[slot, offset], numbers[slot, offset + nbytes]))
        return found

    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    ancestry: list[int] = []  # A bit for the step itself and for each that it follows.
    result = []
    for number, step in enumerate(steps):
        read = pieces([region for regions in step.arguments for region in regions[: step.input_count]])
        written = pieces([region for regions in step.arguments for region in regions[step.input_count :]])
        written |= {-1} if exclusive[number] else set()
        needed = {writer[piece] for piece in read | written if piece in writer}
        needed.update(reader for piece in written for reader in readers.pop(piece, ()))
        direct, covered = [], 1 << number
        for earlier in sorted(needed, reverse=True):
            if not covered >> earlier & 1:
                direct.append(earlier)
                covered |= ancestry[earlier]
        result.append(direct)
        ancestry.append(covered)
        writer.update(dict.fromkeys(written, number))
        for piece in read - written:
            readers.setdefault(piece, []).append(number)
    return result
