"""Matmul on the CPU, in shapes from a square to a single row."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import COMPILED, EAGER, JAX
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.timing import take_turns

SHAPES = (256, 256, 256), (2048, 2048, 2048), (2048, 128, 512), (4096, 768, 3072), (1, 768, 3072)
BFLOAT16_SHAPES = (2048, 2048, 2048), (512, 768, 3072)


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
    return partial(matmul, *(torch.tensor(x.astype(np.float32)).to(getattr(torch, x.dtype.name)) for x in (a, b)))


def _jax(a, b):
    import jax

    a, b, matmul = jax.numpy.array(a), jax.numpy.array(b), jax.jit(jax.numpy.matmul)
    return lambda: matmul(a, b).block_until_ready()


_PEERS = {"NumPy": _numpy, EAGER: _torch, COMPILED: partial(_torch, compiled=True), JAX: _jax}


def _repeat(multiply, count):
    for _ in range(count):
        multiply()


def _as_float32(product):
    return np.asarray(product.float() if type(product).__module__ == "torch" else product).astype(np.float32)


def _operands(shapes, dtype):
    rng = np.random.default_rng(0)
    for rows, inner, columns in shapes:
        a, b = rng.standard_normal((rows, inner), np.float32), rng.standard_normal((inner, columns), np.float32)
        yield f"{rows}×{inner}×{columns}", a.astype(dtype), b.astype(dtype)


def run(peers, shapes=SHAPES, dtype=pg.float32, **timing):
    results, is_wide = [], dtype is pg.float32
    others = {name: peer for name, peer in _PEERS.items() if peers and (is_wide or peer is not _numpy)}
    for title, a, b in _operands(shapes, dtype):
        result, runs, products = Result(title), {}, {}
        for name, prepare in ({OURS: _parigrad} | others).items():
            with result.attempt(name):
                multiply = prepare(a, b)
                products[name], runs[name] = _as_float32(multiply()), partial(_repeat, multiply)
        result.check_agreement(products, tolerance=1e-5 if is_wide else 2**-7)
        take_turns(result, runs, **timing)
        results.append(result)
        yield result
    yield geometric_mean(results)


def calls(shapes=SHAPES, dtype=pg.float32):
    for title, a, b in _operands(shapes, dtype):
        yield title, partial(pg.matmul, pg.asarray(a, device="cpu"), pg.asarray(b, device="cpu"))
