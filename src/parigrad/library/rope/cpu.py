"""Rotary embedding on a processor: a program takes a run of heads."""

import math

from parigrad.core.dtypes import int64
from parigrad.core.shapes import ceil_div
from parigrad.ir.cpu.processor import Processor
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Builder, Kernel
from parigrad.ir.specs import Call
from parigrad.library.impl import define_impl
from parigrad.library.rope.common import Rotation, has_whole_pairs

_PROGRAM_ELEMENTS = 1 << 14


def rope_kernel(call: Call, processor: Processor) -> Kernel:
    builder, lanes = Builder(int64), processor.lanes
    rotation = Rotation(builder, call, aligned=False)
    *grid, width = rotation.x.shape
    heads, each = math.prod(grid), ceil_div(_PROGRAM_ELEMENTS, width)
    first = builder.program_id() * each
    with builder.loop(first, (first + each).minimum(heads)) as number:
        head = coordinates(number, grid)
        for work, start, end in ((rotation.turn, 0, rotation.turned), (rotation.copy, rotation.turned, rotation.pairs)):
            rest = (end - start) % lanes
            if end - rest > start:
                with builder.loop(start, end - rest, lanes) as pair:
                    work(head, pair, lanes)
            if rest:
                work(head, end - rest, rest)
    return builder.finish("rope", ceil_div(heads, each))


define_impl("rope", "cpu", rope_kernel, supports=has_whole_pairs, is_reproducible=True)
