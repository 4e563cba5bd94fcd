"""Runs a processor's kernel, with the masks and the bfloat16 dot instructions that a GPU lacks."""

import numpy as np

from parigrad.core.dtypes import float32, float64, uint32
from parigrad.ir.cpu.amx import SHAPES, SIDE
from parigrad.ir.interpreter.machine import KernelInterpreter, UnsafeKernelError
from parigrad.ir.kernel import Value


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x).astype(float32)


def _half(words: np.ndarray, is_high: bool) -> np.ndarray:
    return _flushed((words & uint32.type(0xFFFF0000) if is_high else words << 16).view(float32)).astype(float64)


class CpuInterpreter(KernelInterpreter):
    _tiles: np.ndarray | None = None  # [8, rows, words, programs], while they are configured.

    def _do_masked_load(self, item: Value, place: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, self._read(item.attr[0], place + np.arange(item.lanes)[:, None], self._active & mask), 0)

    def _do_masked_store(self, item: Value, place: np.ndarray, value: np.ndarray, mask: np.ndarray) -> None:
        wanted = self._active & mask
        content, places = self._reach(item.attr[0], place + np.arange(len(value))[:, None], wanted)
        content[places[wanted]] = value[wanted]

    def _do_prefetch(self, item: Value, place: np.ndarray, *wanted: np.ndarray) -> None:
        """It may point anywhere."""

    def _do_dot_bfloat16(self, item: Value, a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        for is_high in (True, False):
            total = _flushed(_half(a, is_high) * _half(b, is_high) + _flushed(total))
        return total

    def _do_amx_configure(self, item: Value, place: np.ndarray) -> None:
        shapes = self._read(item.attr[0], place + np.arange(len(SHAPES))[:, None], self._active)
        if any(row.tobytes() != SHAPES for row in shapes.T):
            raise UnsafeKernelError("only whole tiles are simulated")
        self._tiles = np.zeros((8, SIDE, SIDE, self._active.size), uint32)

    def _do_amx_release(self, item: Value) -> None:
        self._tiles = None

    def _tile(self, number: int) -> np.ndarray:
        if self._tiles is None:
            raise UnsafeKernelError("a tile is used while none is configured")
        return self._tiles[number]

    def _rows(self, item: Value, place: np.ndarray, stride: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, word = np.indices((SIDE, SIDE))[..., None]
        content, places = self._reach(item.attr[1], place + row * (stride // 4) + word, self._active)
        return content.view(uint32), places[..., self._active]

    def _do_amx_zero(self, item: Value) -> None:
        self._tile(item.attr[0])[..., self._active] = 0

    def _do_amx_load(self, item: Value, place: np.ndarray, stride: np.ndarray) -> None:
        content, places = self._rows(item, place, stride)
        self._tile(item.attr[0])[..., self._active] = content[places]

    _do_amx_stream = _do_amx_load

    def _do_amx_store(self, item: Value, place: np.ndarray, stride: np.ndarray) -> None:
        content, places = self._rows(item, place, stride)
        content[places] = self._tile(item.attr[0])[..., self._active]

    def _do_amx_dot(self, item: Value) -> None:
        """The products of the low halves and of the high are summed apart, and then join the totals."""
        totals, a, b = map(self._tile, item.attr)
        low, high = (_flushed(np.einsum("mkp,knp->mnp", _half(a, half), _half(b, half))) for half in (False, True))
        sums = _flushed(_flushed(totals.view(float32)) + _flushed(low + high))
        totals[..., self._active] = sums.view(uint32)[..., self._active]
