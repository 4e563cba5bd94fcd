"""The training step in parigrad."""

import itertools

import parigrad as pg
from benchmarks.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY
from parigrad import optim
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss


class Training:
    def __init__(self, workload, weights, batches):
        self.device, self.mode = workload.device, pg.exact if workload.exact else None
        config = GPTConfig(workload.layers, workload.width, workload.heads, workload.context, workload.vocabulary)
        with pg.default_device(self.device):
            model = GPT(config)
            if weights is not None:
                model.load_state_dict(weights)
            optimizer = optim.AdamW(model.parameters(), LR, BETAS, EPS, WEIGHT_DECAY)
            self.batches = itertools.cycle([(pg.asarray(tokens), pg.asarray(targets)) for tokens, targets in batches])

        @pg.compile
        def train(tokens, targets):
            with pg.autocast(pg.bfloat16 if workload.bfloat16 else None):
                loss, grads = pg.value_and_grad(next_token_loss)(model, tokens, targets)
            optimizer.step(optim.clip_grad_norm(grads, MAX_NORM)[0])
            return loss

        self.train = train

    def step(self):
        if self.mode is None:
            return self.train(*next(self.batches))
        with self.mode():
            return self.train(*next(self.batches))

    def wait(self):
        pg.synchronize(self.device)

    def peak_bytes(self):
        return pg.stats(self.device).peak_bytes
