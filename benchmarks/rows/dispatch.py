"""Many uncompiled ops on a tiny array, where only the cost of recording and scheduling counts."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import EAGER
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns

ELEMENTS = 16


def _chain(x, y, tanh, ops):
    """Five ops a round: with arrays, with Python numbers, and a function."""
    for _ in range(ops // 5):
        x = tanh(x * y + 0.25) * 1.5 - y
    return np.asarray(x)


def _repeat(chain, count):
    for _ in range(count):
        chain()


def run(peers, ops=1000, **timing):
    values = np.random.default_rng(0).uniform(0.1, 0.5, (2, ELEMENTS)).astype(np.float32)
    result = Result(f"{ops:,} uncompiled ops on {ELEMENTS} elements, recorded and read")
    chains = {OURS: partial(_chain, *(pg.asarray(row, device="cpu") for row in values), pg.tanh, ops)}
    if peers:
        import torch

        chains[EAGER] = partial(_chain, *map(torch.tensor, values), torch.tanh, ops)
    result.check_agreement({name: chain() for name, chain in chains.items()}, tolerance=1e-5)
    take_turns(result, {name: partial(_repeat, chain) for name, chain in chains.items()}, **timing)
    yield result
