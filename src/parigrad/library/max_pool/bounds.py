"""References for max pooling and its derivative, with their error bounds."""

import functools

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import Evaluate, by_op_reference, reference_of
from parigrad.bounds.sums import added_up
from parigrad.ir.specs import Call
from parigrad.library.max_pool.op import MAX_POOL, UNPOOL


@reference_of("pool_planes", part_of="max_pool")
def _pool(call: Call, model: ErrorModel, x: Bounded) -> list[Bounded]:
    return [*map(Bounded, by_op_reference(MAX_POOL, call, [x]))]


@reference_of("unpool_planes", part_of="unpool")
def _unpool(call: Call, model: ErrorModel, x: Bounded, winners: Bounded) -> list[Bounded]:
    def add(values: np.ndarray) -> np.ndarray:
        return by_op_reference(UNPOOL, call, [Bounded(values), winners])[0]

    return [added_up(add, x, call.results[0].dtype, model)]


def _by_tiles(by_planes: Evaluate, call: Call, model: ErrorModel, *operands: Bounded) -> list[Bounded]:
    results = by_planes(call._replace(attrs=tuple(x for x in call.attrs if x[0] != "channels_last")), model, *operands)
    return [x.moved(lambda x: np.moveaxis(x, 1, 3)) if call.attr("channels_last") else x for x in results]


reference_of("pool_tiles", part_of="max_pool")(functools.partial(_by_tiles, _pool))
reference_of("unpool_tiles", part_of="unpool")(functools.partial(_by_tiles, _unpool))
