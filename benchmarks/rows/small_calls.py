"""Compiled calls with so little arithmetic that their time is the host's: checking guards, binding and launching."""

from functools import partial

import numpy as np

from benchmarks.contenders import plain
from benchmarks.results import Result
from benchmarks.timing import take_turns

_OBSERVATION = np.random.default_rng(0).standard_normal((1, plain.FEATURES), np.float32)


def _policy(library):
    model = library.model(plain.mlp).requires_grad_(False)
    return partial(library.compile(lambda x: model(x).max()), library.array(_OBSERVATION))


def _few_arguments(library):
    return partial(library.compile(lambda a, b, c: a * b + c), *(library.array(_OBSERVATION + n) for n in range(3)))


def _many_parameters(library):
    model = library.model(partial(plain.mlp, layers=75, width=4)).requires_grad_(False)
    return partial(library.compile(lambda x: model(x)), library.array(_OBSERVATION))


_POLICY = "a compiled three-layer policy on one observation, from NumPy to .item()"
_CALLS = {
    "a compiled call with three small arguments": _few_arguments,
    "a compiled call of a model with 150 small parameters": _many_parameters,
}


def _act(policy, array, count):
    for _ in range(count):
        value = policy(array(_OBSERVATION)).item()
    return value


def _call(call, count):
    for _ in range(count):
        out = call()
    return np.asarray(out)


def _measured(title, runs, timing):
    result = Result(title)
    result.check_agreement({name: run(1) for name, run in runs.items()}, tolerance=1e-4)
    take_turns(result, runs, **timing)
    return result


def policy(peers, **timing):
    libraries = plain.libraries("cpu", peers, compiled=True)
    yield _measured(_POLICY, {name: partial(_act, _policy(x).func, x.array) for name, x in libraries.items()}, timing)


def overhead(peers, **timing):
    libraries = plain.libraries("cpu", peers, compiled=True)
    for title, make in _CALLS.items():
        yield _measured(title, {name: partial(_call, make(x)) for name, x in libraries.items()}, timing)


def policy_calls():
    yield _POLICY, _policy(plain.Parigrad("cpu", compiled=True))


def overhead_calls():
    for title, make in _CALLS.items():
        yield title, make(plain.Parigrad("cpu", compiled=True))
