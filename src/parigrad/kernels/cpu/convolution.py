"""Convolution on a processor: the packed matmul, with its right panels gathered from the image."""

import math

from parigrad.core.dtypes import int64
from parigrad.core.shapes import round_up
from parigrad.kernels.cpu import planes
from parigrad.kernels.cpu.matmul import Panels, Side, Task
from parigrad.kernels.cpu.planes import read_spaced
from parigrad.kernels.cpu.processor import Processor, Template
from parigrad.kernels.cpu.tiles import transposed
from parigrad.kernels.ir import Kernel, Value
from parigrad.kernels.patches import Patches, last_run, offset_of, piece_length, split_patches
from parigrad.kernels.specs import Call


def _joined(pieces: list[Value]) -> Value:
    if pieces[0].lanes == 1:
        return pieces[0].builder.pack(pieces)
    while len(pieces) > 1:
        pieces = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


class _PatchPanels(Panels):
    """Past the last column or the end of the depth, the last piece is read again. No result uses it."""

    def __init__(self, patches: Patches, side: Side, first: Value, span: int, width: int, depth: int, lanes: int):
        super().__init__(side, first, span, width, round_up(depth, lanes), lanes)
        self.patches = patches
        self.along_depth = piece_length(patches.depth, lanes) > 2 * piece_length(patches.columns, lanes)
        self.piece = 1 if self.along_depth else piece_length(patches.columns, lanes)
        self.panels = (self.count + (width - 1)) // width
        self.offsets = self.builder.scratch(int64, span // self.piece)
        with self.builder.loop(0, span // self.piece) as number:
            column = (first + number * self.piece).minimum(side.extent - self.piece)
            self.builder.store(self.offsets, number, offset_of(column, patches.columns))

    def pack(self, k0: Value, depth: Value) -> None:
        (self._pack_squares if self.along_depth else self._pack_rows)(k0, depth)

    def _pack_rows(self, k0: Value, depth: Value) -> None:
        builder, piece, stride = self.builder, self.piece, last_run(self.patches.columns)[1]
        with builder.loop(0, depth) as k, builder.loop(0, self.panels) as panel:
            row = self.side.origin + offset_of(k0 + k, self.patches.depth)
            for number in range(self.width // piece):
                place = row + builder.load(self.offsets, panel * (self.width // piece) + number)
                value = read_spaced(self.side.memory, place, piece, stride)
                builder.store(self.memory, self.place(panel, k) + number * piece, value)

    def _pack_squares(self, k0: Value, depth: Value) -> None:
        builder, lanes, layout = self.builder, self.lanes, self.patches.depth
        piece, stride = piece_length(layout, lanes), last_run(layout)[1]
        with builder.loop(0, self.panels) as panel, builder.loop(0, self.width, lanes) as start:
            columns = [builder.load(self.offsets, panel * self.width + start + lane) for lane in range(lanes)]
            with builder.loop(0, depth, lanes) as k:
                starts = [(k0 + k + skip).minimum(layout.size - piece) for skip in range(0, lanes, piece)]
                places = [self.side.origin + offset_of(at, layout) for at in starts]
                square = [
                    _joined([read_spaced(self.side.memory, place + column, piece, stride) for place in places])
                    for column in columns
                ]
                for step, value in enumerate(transposed(square)):
                    builder.store(self.memory, self.place(panel, k) + start + step * self.width, value)


def patch_matmul_kernel(call: Call, processor: Processor) -> Kernel:
    plain, patches = split_patches(call)
    task = Task(plain, processor, lambda *arguments: _PatchPanels(patches, *arguments))
    task.emit()
    return task.builder.finish("convolution", math.prod(task.grid))


TEMPLATES: dict[str, Template] = {"patch_matmul": patch_matmul_kernel, **planes.TEMPLATES}
