"""Loops in which a size or an offset changes at every step. Each starts from an empty cache, and reads every result.

A loop takes a library, and gives a function from a step's number to that step's work.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import plain
from benchmarks.contenders.plain import CLASSES, FEATURES, TOKENS
from benchmarks.machine import empty_cache
from benchmarks.results import Result
from benchmarks.timing import time_each_step

_CHECKED_TRAINING_STEPS = 6  # Later, rounding has led the two runs apart.


def _encoder(library, steps):
    generator, step = np.random.default_rng(0), library.training_step(plain.encoder)
    sizes = generator.integers((4, 8), (33, 65), (steps, 2))
    batches = [(generator.integers(0, CLASSES, size[0]), generator.integers(0, TOKENS, size)) for size in sizes]
    return lambda i: partial(step, *map(library.array, batches[i]))


def _graphs(library, steps):
    generator, step, graphs = np.random.default_rng(0), library.training_step(plain.graph_network), []
    for nodes, edges in generator.integers((50, 200), (500, 2000), (steps, 2)):
        features = generator.standard_normal((nodes, FEATURES), np.float32)
        graphs.append((generator.integers(0, CLASSES, nodes), features, *generator.integers(0, nodes, (2, edges))))
    return lambda i: partial(step, *map(library.array, graphs[i]))


def _slices(library, steps):
    generator, step = np.random.default_rng(0), library.training_step(plain.mlp)
    x = library.array(generator.standard_normal((steps + 48, FEATURES), np.float32))
    labels = library.array(generator.integers(0, CLASSES, steps + 48))
    return lambda i: partial(step, labels[i : i + 48], x[i : i + 48])


def _replay_buffer(library, steps):
    generator, buffer = np.random.default_rng(0), library.array(np.zeros((10_000, 64), np.float32))
    rows = generator.random((steps, 64), np.float32)
    picks = [generator.integers(0, i + 1, 16) for i in range(steps)]

    def step(i, row, picked):
        buffer[i] = row
        return buffer[picked].mean()

    return lambda i: partial(step, i, library.array(rows[i]), library.array(picks[i]))


def _growing_context(library, steps):
    rows = np.random.default_rng(0).standard_normal((steps + 1, 1, 64), np.float32)
    context = [library.array(rows[0])]

    def step(query):
        (matrix,) = context
        attended = library.nn.functional.softmax(query @ matrix.T / 8, -1) @ matrix
        context[0] = library.concat([matrix, attended + query])
        return attended.argmax()

    return lambda i: partial(step, library.array(rows[i + 1]))


class Loop(NamedTuple):
    title: str
    make: Callable
    steps: int
    is_training: bool  # Then parigrad's step is compiled.


ENCODER = Loop("compiled step of an encoder, each batch with its own size and length", _encoder, 200, True)
GRAPHS = Loop("compiled step of a graph network, each graph with its own size", _graphs, 200, True)
SLICES = Loop("compiled step of an MLP on x[i : i + 48]", _slices, 1000, True)
REPLAY_BUFFER = Loop("uncompiled: write a row of a buffer, and read the mean of 16 rows", _replay_buffer, 2000, False)
GROWING_CONTEXT = Loop("uncompiled: attend over a matrix, append a row, read an argmax", _growing_context, 1500, False)


def _read(work, i):
    return work(i)().item()


def run(loop, device, peers, max_seconds=5.0):
    half, whole = Result(loop.title), Result("the whole run, with compiling")
    with empty_cache():
        libraries = plain.libraries(device, peers, compiled=loop.is_training)
        steps = {name: partial(_read, loop.make(library, loop.steps)) for name, library in libraries.items()}
        answers = time_each_step(half, whole, steps, loop.steps, max_seconds)
    checked = _CHECKED_TRAINING_STEPS if loop.is_training else None
    half.check_agreement({name: values[:checked] for name, values in answers.items()}, tolerance=1e-3)
    whole.agrees = half.agrees
    yield from (half, whole)


def calls(loop, device):
    yield loop.title, loop.make(plain.Parigrad(device, compiled=loop.is_training), loop.steps)(0)
