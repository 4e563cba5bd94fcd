"""Training steps of everyday models: some written in plain layers, and some that come through `from_torch`."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import COMPILED, EAGER, GRAPHED, plain
from benchmarks.contenders.suite import SUITE
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.timing import take_turns

HELD_OUT = "vit", "t5", "swin", "yolos"  # Nothing is tuned on these, and nobody reads their profiles.


def models():
    from benchmarks.contenders.imported import IMPORTED

    return SUITE | IMPORTED


def _workload(key, device, is_ours):
    """The model, its loss as a function of it and the batch, and the batch. Both libraries get the same numbers."""
    if key in SUITE:
        library = plain.Parigrad(device, compiled=True) if is_ours else plain.Torch("cpu")
        batch = map(library.array, SUITE[key].batch_of(np.random.default_rng(0), device))
        cross_entropy = library.nn.functional.cross_entropy
        return library.model(SUITE[key].build), lambda model, labels, *x: cross_entropy(model(*x), labels), list(batch)
    from benchmarks.contenders.imported import IMPORTED, loss_of

    model, batch = IMPORTED[key].build(), IMPORTED[key].batch("cpu", sized_for=device)
    if is_ours:
        with pg.default_device(device):
            model, batch = pg.from_torch(model, **batch), {name: pg.asarray(x.numpy()) for name, x in batch.items()}
    return model, lambda model, *x: loss_of(model(**dict(zip(batch, x, strict=True)))), list(batch.values())


def training_step(name, key, device):
    """It gives the loss without waiting for it."""
    model, loss_of, batch = _workload(key, device, name == OURS)
    if name != OURS:
        from benchmarks.contenders import expert_torch

        return expert_torch.training_step(model, loss_of, batch, device, compiled=name != EAGER)
    optimizer = pg.optim.AdamW(model.parameters(), 1e-5)

    def step(*batch):
        with pg.autocast(pg.bfloat16 if device == "cuda" else None):
            loss, grads = pg.value_and_grad(loss_of)(model, *batch)
        optimizer.step(grads)
        return loss

    return partial(pg.compile(step), *batch)


def train(step, device, count):
    for _ in range(count):
        loss = step()
    loss.item()
    pg.synchronize(device)


def run(device, peers, keys=None):
    names, results = (OURS, *((GRAPHED,) if device == "cuda" else (EAGER, COMPILED)) * peers), {}
    for key in keys or models():
        result = results[key] = Result(f"step of {models()[key].title}" + ", held out" * (key in HELD_OUT))
        runs, losses = {}, {}
        for name in names:
            with result.attempt(name):
                step = training_step(name, key, device)
                losses[name], runs[name] = [step().item() for _ in range(5)], partial(train, step, device)
        result.check_agreement(losses, tolerance=0.2)  # Each draws its own dropout.
        take_turns(result, runs)
        yield result
    yield geometric_mean(list(results.values()))


def calls(device):
    for key, model in models().items():
        yield f"step of {model.title}", training_step(OURS, key, device)
