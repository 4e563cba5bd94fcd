"""Rotary embedding on a GPU: a thread takes one vector of pairs."""

import math

from parigrad.core.shapes import ceil_div
from parigrad.ir.gpu.hardware import Gpu
from parigrad.ir.indices import coordinates
from parigrad.ir.kernel import Kernel
from parigrad.ir.specs import Call
from parigrad.library.impl import define_impl
from parigrad.library.rope.common import Rotation, has_whole_pairs

_THREADS = 256


def rope_kernel(call: Call, gpu: Gpu) -> Kernel:
    builder = gpu.builder(call)
    rotation = Rotation(builder, call, aligned=True)
    lanes = math.gcd(rotation.pairs, *(x.vector_lanes(4) for x in (rotation.x, *rotation.tables)))
    grid = (*rotation.x.shape[:3], rotation.pairs // lanes)
    number = builder.program_id() * _THREADS + builder.thread()
    with builder.when(number < math.prod(grid)):
        *head, vector = coordinates(number, grid)
        pair = vector * lanes
        with builder.when(rotation.turned == rotation.pairs or pair < rotation.turned):
            rotation.turn(head, pair, lanes)
        if rotation.turned < rotation.pairs:
            with builder.when(pair >= rotation.turned):
                rotation.copy(head, pair, lanes)
    return builder.finish("rope", ceil_div(math.prod(grid), _THREADS), _THREADS)


define_impl("rope", "gpu", rope_kernel, supports=has_whole_pairs, is_reproducible=True)
