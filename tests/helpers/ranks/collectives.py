"""Each rank's side of the tests of collectives."""

import contextlib
import os

import numpy as np

import parigrad as pg
from parigrad import distributed
from parigrad.core.host import thread_count
from parigrad.distributed import world
from ranks import nccl_calls

FULL = os.environ.get("PARIGRAD_TEST_FULL") == "1"
DTYPES = ["float32", "bfloat16", "int64", "int16", "bool", "complex64"]
DTYPES += ["float64", "float16", "int8", "uint8", "int32", "uint32", "uint64", "uint16"] * FULL
ROWS = 24  # It divides among the usual numbers of GPUs.


def values_of(rank, dtype="float32"):
    """Whole numbers, whose sum is the same in any order."""
    drawn = np.random.default_rng(rank).integers(0, 20, (2, ROWS, 5))
    return {"bool": drawn[0] > 12, "complex64": drawn[0] + 1j * drawn[1]}.get(dtype, drawn[0]).astype(dtype)


def spread_out(rank):
    """Their sum depends on its order."""
    rng = np.random.default_rng(rank)
    return (rng.standard_normal(100_001) * 10.0 ** rng.integers(-4, 4, 100_001)).astype("float32")


def _all_four(x):
    last = distributed.world_size() - 1
    return (
        distributed.all_reduce(x),
        distributed.reduce_scatter(x),
        distributed.all_gather(x),
        distributed.broadcast(x, last),
    )


def every_dtype():
    return {dtype: [x.numpy() for x in _all_four(values_of(distributed.rank(), dtype))] for dtype in DTYPES}


def other_ops():
    x = values_of(distributed.rank())
    x[distributed.rank(), 0] = np.nan
    return {op: distributed.all_reduce(x, op).numpy() for op in ("mean", "max", "min")}


def odd_shapes():
    x = pg.asarray(values_of(distributed.rank()))
    made = distributed.all_gather(x[0, 0]), distributed.all_reduce(x[0, 0]), distributed.all_gather(x.T[::2])
    return [x.numpy() for x in (*made, distributed.all_gather(x[:, :0]))]


def compiled():
    total = pg.zeros((ROWS, 5))

    @pg.compile
    def step(x):
        total[...] = distributed.all_reduce(total + x)
        dropped = distributed.all_reduce(x * 2)  # By all ranks but the first.
        return [*_all_four(x + 1), total * 1, dropped if distributed.rank() == 0 else x]

    x = values_of(distributed.rank())
    return [[result.numpy() for result in step(x + call)] for call in range(3)]


def gradients():
    x, scale = pg.asarray(values_of(distributed.rank())), distributed.rank() + 1

    def gradient(x):
        losses = [lambda x, n=n: (_all_four(x)[n] ** 2).sum() * scale for n in range(4)]
        return [pg.grad(loss)(x) for loss in losses]

    return [[grad.numpy() for grad in f(x)] for f in (gradient, pg.compile(gradient))]


def exact_sum():
    with contextlib.nullcontext() if pg.zeros(()).device.kind == "webgpu" else pg.exact():
        return distributed.all_reduce(spread_out(distributed.rank())).numpy()


def agreements():
    rank = distributed.rank()
    world.barrier()
    flags = world.any_rank(False), world.any_rank(rank == distributed.world_size() - 1)
    return rank, world.broadcast_object({"from": rank}), flags, thread_count(), pg.zeros(()).device.ordinal


def calls_into_nccl():
    return dict(nccl_calls.counts)


CASES = [agreements, every_dtype, other_ops, odd_shapes, compiled, gradients, exact_sum, calls_into_nccl]
