"""Everyday array work that memory bounds: maps, reductions, scans, sorting, indexing and the FFT."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import COMPILED, EAGER, JAX
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.timing import take_turns

NUMPY = "NumPy"


class Task(NamedTuple):
    """`general(xp, *inputs)` serves each library that `special` does not name."""

    inputs: tuple[str, ...]
    general: Callable
    special: dict[str, Callable] = {}
    tolerance: float = 1e-5


def _numpy_softmax(xp, x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return np.divide(weights, weights.sum(1, keepdims=True), out=weights)


def _numpy_scatter_add(xp, x, indices):
    np.add.at(total := np.zeros_like(x), indices, x)
    return total


def _jax_softmax(xp, x):
    import jax

    return jax.nn.softmax(x)


TASKS = {
    "8-op chain with exp": Task(("matrix",), lambda xp, x: (xp.exp(-(x * x) * 0.5) * x + 1) * 3 - x),
    "softmax": Task(
        ("matrix",),
        lambda xp, x: xp.softmax(x, 1),
        {"parigrad": lambda xp, x: F.softmax(x, 1), "numpy": _numpy_softmax, "jax": _jax_softmax},
    ),
    "sum over axis 0": Task(("matrix",), lambda xp, x: x.sum(0)),
    "sum over axis 1": Task(("matrix",), lambda xp, x: x.sum(1)),
    "transposed copy": Task(
        ("matrix",),
        lambda xp, x: x.T,
        {"numpy": lambda xp, x: np.ascontiguousarray(x.T), "torch": lambda xp, x: x.T.contiguous()},
    ),
    # NumPy adds one element at a time in float32, so its error grows with the length.
    "cumsum": Task(("flat",), lambda xp, x: xp.cumsum(x, 0), tolerance=1e-3),
    "stable argsort": Task(("flat",), lambda xp, x: xp.argsort(x, stable=True), tolerance=0),
    "gather": Task(("flat", "indices"), lambda xp, x, indices: x[indices], tolerance=0),
    "scatter-add": Task(
        ("flat", "indices"),
        lambda xp, x, indices: xp.scatter_add(xp.zeros_like(x), indices, x),
        {
            "numpy": _numpy_scatter_add,
            "torch": lambda xp, x, indices: xp.zeros_like(x).scatter_add_(0, indices, x),
            "jax": lambda xp, x, indices: xp.zeros_like(x).at[indices].add(x),
        },
    ),
    "FFT of each row": Task(("complex",), lambda xp, x: xp.fft.fft(x)),
}


class Contender(NamedTuple):
    """`start()` begins the work, `wait(result)` ends it, and `fetch(result)` gives it to NumPy."""

    start: Callable
    wait: Callable = lambda result: None
    fetch: Callable = np.asarray


def _bound(task, library, xp):
    return partial(task.special.get(library, task.general), xp)


def _parigrad(task, inputs, device):
    function = pg.compile(_bound(task, "parigrad", pg))
    return Contender(partial(function, *(pg.asarray(x, device=device) for x in inputs)), pg.eval)


def _numpy(task, inputs, device):
    return Contender(partial(_bound(task, "numpy", np), *inputs))


def _torch(task, inputs, device, compiled=False):
    import torch

    function = _bound(task, "torch", torch)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    start = partial(function, *(torch.tensor(x, device=device) for x in inputs))
    return Contender(start, lambda _: device == "cpu" or torch.cuda.synchronize(), lambda x: x.cpu().numpy())


def _jax(task, inputs, device):
    import jax

    start = partial(jax.jit(_bound(task, "jax", jax.numpy)), *map(jax.numpy.array, inputs))
    return Contender(lambda: start().block_until_ready())


# A CUDA graph would gain nothing here, since the shortest of these kernels outlasts its launch several times.
_PEERS = {NUMPY: _numpy, EAGER: _torch, COMPILED: partial(_torch, compiled=True), JAX: _jax}


def _repeat(contender, count):
    for _ in range(count):
        result = contender.start()
    contender.wait(result)


def _data(side):
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((side, side), np.float32)
    indices = generator.integers(0, matrix.size, matrix.size)
    return {"matrix": matrix, "flat": matrix.reshape(-1), "indices": indices, "complex": matrix + 1j * matrix[::-1]}


def run(device, side, peers, names=None, tasks=TASKS, **timing):
    names = names or (_PEERS if device == "cpu" else (EAGER, COMPILED))
    makers, data, results = {OURS: _parigrad} | {name: _PEERS[name] for name in names if peers}, _data(side), []
    for title in tasks:
        task, result, runs, answers = TASKS[title], Result(f"{title}, {side}×{side} elements"), {}, {}
        for name, make in makers.items():
            with result.attempt(name):
                contender = make(task, [data[key] for key in task.inputs], device)
                answers[name], runs[name] = contender.fetch(contender.start()), partial(_repeat, contender)
        result.check_agreement(answers, task.tolerance)
        answers.clear()
        take_turns(result, runs, **{"rounds": 3 if device == "cpu" else 5, "turn_seconds": 0.15} | timing)
        results.append(result)
        yield result
    yield geometric_mean(results)


def calls(device, side):
    data = _data(side)
    for title, task in TASKS.items():
        yield title, _parigrad(task, [data[key] for key in task.inputs], device).start
