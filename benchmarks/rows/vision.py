"""A training step of ResNet-18 on the cpu: forward, backward, clipping and AdamW."""

from functools import partial

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import COMPILED, EAGER
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns
from benchmarks.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY
from examples.resnet18 import ResNet18
from parigrad import optim

BATCH, SIDE = 16, 128


def _parigrad(weights, images, labels):
    with pg.default_device("cpu"):
        model = ResNet18()
        model.load_state_dict(weights)
        optimizer = optim.AdamW(model.parameters(), LR, BETAS, EPS, WEIGHT_DECAY)

        @pg.compile
        def step(images, labels):
            loss, grads = pg.value_and_grad(lambda model: F.cross_entropy(model(images), labels))(model)
            optimizer.step(optim.clip_grad_norm(grads, MAX_NORM)[0])
            return loss

        return partial(step, pg.asarray(images), pg.asarray(labels))


def _torch(*data, **options):
    from benchmarks.contenders.resnet_torch import training_step

    return training_step(*data, **options)


_PEERS = {
    EAGER: _torch,
    f"{EAGER}, channels last": partial(_torch, channels_last=True),
    f"{COMPILED}, channels last": partial(_torch, compiled=True, channels_last=True),
}


def _data(batch, side):
    generator = np.random.default_rng(0)
    with pg.default_device("cpu"):
        pg.random.seed(0)
        weights = {name: np.asarray(value) for name, value in ResNet18().state_dict().items()}
    return weights, generator.standard_normal((batch, 3, side, side), np.float32), generator.integers(0, 1000, batch)


def _title(batch, side):
    return f"step of ResNet-18, batch {batch}, {side}×{side}"


def _train(step, count):
    for _ in range(count):
        step()
    pg.synchronize("cpu")


def run(peers, names=None, batch=BATCH, side=SIDE, **timing):
    result, data = Result(_title(batch, side)), _data(batch, side)
    runs, losses = {}, {}
    for name, make in ({OURS: _parigrad} | {name: _PEERS[name] for name in names or _PEERS if peers}).items():
        with result.attempt(name):
            step = make(*data)
            losses[name], runs[name] = [float(step()) for _ in range(2)], partial(_train, step)
    # Adam's first step is the sign of each gradient, which rounding decides for the smallest.
    result.check_agreement(losses, tolerance=2e-3)
    take_turns(result, runs, **timing)
    yield result


def calls(batch=BATCH, side=SIDE):
    yield _title(batch, side), _parigrad(*_data(batch, side))
