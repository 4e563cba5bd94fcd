"""float32 matmul on the CPU, in shapes from a square to a single row."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import COMPILED, EAGER, JAX
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.timing import take_turns

SHAPES = (256, 256, 256), (2048, 2048, 2048), (2048, 128, 512), (4096, 768, 3072), (1, 768, 3072)


def _parigrad(a, b):
    a, b, matmul = pg.asarray(a, device="cpu"), pg.asarray(b, device="cpu"), pg.compile(pg.matmul)

    def multiply():
        pg.eval(product := matmul(a, b))
        return product

    return multiply


def _numpy(a, b):
    return partial(np.matmul, a, b)


def _torch(a, b, compiled=False):
    import torch

    matmul = torch.compile(lambda a, b: a @ b, dynamic=False) if compiled else torch.matmul
    return partial(matmul, torch.tensor(a), torch.tensor(b))


def _jax(a, b):
    import jax

    a, b, matmul = jax.numpy.array(a), jax.numpy.array(b), jax.jit(jax.numpy.matmul)
    return lambda: matmul(a, b).block_until_ready()


_PEERS = {"NumPy": _numpy, EAGER: _torch, COMPILED: partial(_torch, compiled=True), JAX: _jax}


def _repeat(multiply, count):
    for _ in range(count):
        multiply()


def _operands(shapes):
    rng = np.random.default_rng(0)
    for rows, inner, columns in shapes:
        a, b = rng.standard_normal((rows, inner), np.float32), rng.standard_normal((inner, columns), np.float32)
        yield f"{rows}×{inner}×{columns}", a, b


def run(peers, shapes=SHAPES, **timing):
    results = []
    for title, a, b in _operands(shapes):
        result, runs, products = Result(title), {}, {}
        for name, prepare in ({OURS: _parigrad} | (_PEERS if peers else {})).items():
            with result.attempt(name):
                multiply = prepare(a, b)
                products[name], runs[name] = np.asarray(multiply()), partial(_repeat, multiply)
        result.check_agreement(products, tolerance=1e-5)
        take_turns(result, runs, **timing)
        results.append(result)
        yield result
    yield geometric_mean(results)


def calls(shapes=SHAPES):
    for title, a, b in _operands(shapes):
        yield title, partial(pg.matmul, pg.asarray(a, device="cpu"), pg.asarray(b, device="cpu"))
