"""Many uncompiled ops on a tiny array, where only the cost of recording and scheduling counts."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import EAGER
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns

ELEMENTS, OPS = 16, 1000


def _chain(x, y, tanh, ops):
    """Five ops a round: with arrays, with Python numbers, and a function."""
    for _ in range(ops // 5):
        x = tanh(x * y + 0.25) * 1.5 - y
    return x


def _values():
    return np.random.default_rng(0).uniform(0.1, 0.5, (2, ELEMENTS)).astype(np.float32)


def _parigrad(ops):
    return partial(_chain, *(pg.asarray(row, device="cpu") for row in _values()), tanh=pg.tanh, ops=ops)


def _repeat(chain, count):
    for _ in range(count):
        np.asarray(chain())


def run(peers, ops=OPS, **timing):
    result = Result(f"{ops:,} uncompiled ops on {ELEMENTS} elements, recorded and read")
    chains = {OURS: _parigrad(ops)}
    if peers:
        import torch

        chains[EAGER] = partial(_chain, *map(torch.tensor, _values()), torch.tanh, ops)
    result.check_agreement({name: np.asarray(chain()) for name, chain in chains.items()}, tolerance=1e-5)
    take_turns(result, {name: partial(_repeat, chain) for name, chain in chains.items()}, **timing)
    yield result


def calls(ops=OPS):
    yield f"{ops:,} ops on {ELEMENTS} elements, as one compiled call", _parigrad(ops)
