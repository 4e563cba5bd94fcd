"""Collectives on flat arrays in host memory. Ranks are always combined from first to last, so results repeat."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parigrad.distributed.process_group import ProcessGroup

Arrays: TypeAlias = Sequence[np.ndarray]
COMBINERS: dict[str, Callable[..., np.ndarray]] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_PACKED_BYTES = 1 << 16  # A smaller message costs more than copying it into a shared one.


def _peers(group: ProcessGroup) -> list[int]:
    """Each rank begins with another, so that none is flooded."""
    return [(group.rank + distance) % group.size for distance in range(1, group.size)]


def _part(array: np.ndarray, rank: int, group: ProcessGroup) -> np.ndarray:
    return array[array.size * rank // group.size : array.size * (rank + 1) // group.size]


def reduce_scatter(group: ProcessGroup, operands: Arrays, results: Arrays, op: str) -> None:
    peers = _peers(group)
    arrived = [{peer: np.empty_like(result) for peer in peers} for result in results]
    group.send_recv(
        [(peer, _part(operand, peer, group)) for peer in peers for operand in operands],
        [(peer, parts[peer]) for peer in peers for parts in arrived],
    )
    for operand, result, parts in zip(operands, results, arrived, strict=True):
        parts[group.rank] = _part(operand, group.rank, group)
        # The result may lie over this rank's own part, so it is written last.
        total, spare = parts[0], parts.get(1 if group.rank == 0 else 0)
        with np.errstate(all="ignore"):
            for rank in range(1, group.size):
                total = COMBINERS[op](total, parts[rank], out=result if rank == group.size - 1 else spare)
        if total is not result:
            result[:] = total


def _spread_parts(group: ProcessGroup, arrays: Arrays) -> None:
    peers = _peers(group)
    group.send_recv(
        [(peer, _part(array, group.rank, group)) for peer in peers for array in arrays],
        [(peer, _part(array, peer, group)) for peer in peers for array in arrays],
    )


def all_reduce(group: ProcessGroup, operands: Arrays, results: Arrays, op: str) -> None:
    """Each rank combines one part for all, which moves no more bytes than a ring does."""
    small: dict[np.dtype, list[int]] = {}
    for number, operand in enumerate(operands):
        if operand.nbytes < _PACKED_BYTES * group.size:
            small.setdefault(operand.dtype, []).append(number)
    packs = [np.concatenate([operands[number] for number in numbers]) for numbers in small.values()]
    large = [number for number, operand in enumerate(operands) if operand.nbytes >= _PACKED_BYTES * group.size]
    sent, totals = ([arrays[number] for number in large] + packs for arrays in (operands, results))
    reduce_scatter(group, sent, [_part(total, group.rank, group) for total in totals], op)
    _spread_parts(group, totals)
    for numbers, pack in zip(small.values(), packs, strict=True):
        for number in numbers:
            results[number][:], pack = pack[: results[number].size], pack[results[number].size :]


def all_gather(group: ProcessGroup, operands: Arrays, results: Arrays) -> None:
    for operand, result in zip(operands, results, strict=True):
        _part(result, group.rank, group)[:] = operand
    _spread_parts(group, results)


def broadcast(group: ProcessGroup, operands: Arrays, results: Arrays, root: int) -> None:
    for operand, result in zip(operands, results, strict=True):
        if group.rank == root:
            result[:] = operand
        group.broadcast(result, root)
