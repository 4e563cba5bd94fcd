"""Plans work for a device that need not be present."""

import pytest

import parigrad as pg
from parigrad import optim
from parigrad.backends import backend_for
from parigrad.backends.cuda.target import describe_gpu, make_target
from parigrad.core.devices import CPU
from parigrad.models.gpt import GPT, next_token_loss
from parigrad.runtime import plan_cache
from parigrad.tracing.rehearsal import plan_of

GPUS = {"sm_90": describe_gpu(9, 227 << 10), "sm_86": describe_gpu(8, 99 << 10), "sm_75": describe_gpu(7, 64 << 10)}


def plan_for(architecture, function):
    """The plan of `function()`, whose arrays are on the cpu, as it would be on that GPU or on the "cpu"."""
    with pytest.MonkeyPatch.context() as patch:
        if architecture != "cpu":
            patch.setattr(backend_for(CPU), "target", make_target(GPUS[architecture]))
        patch.setattr(plan_cache, "_caches", {})
        return plan_of(function)


def training_step(config, batch, dtype):
    model = GPT(config)
    optimizer, tokens = optim.AdamW(model.parameters()), pg.zeros((batch, config.context), pg.int64)

    def step():
        with pg.autocast(dtype):
            loss, grads = pg.value_and_grad(next_token_loss)(model, tokens, tokens)
        optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    return step
