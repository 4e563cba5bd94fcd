"""The training step in PyTorch: eager, compiled, and compiled inside a CUDA graph."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import BETAS, EPS, LR, MAX_NORM, WEIGHT_DECAY


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in self.c_attn(x).split(width, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).reshape(batch, length, width))


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = MLP(width)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.wte = nn.Embedding(workload.vocabulary, workload.width)
        self.wpe = nn.Embedding(workload.context, workload.width)
        self.h = nn.ModuleList(Block(workload.width, workload.heads) for _ in range(workload.layers))
        self.ln_f = nn.LayerNorm(workload.width)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * workload.layers) if "c_proj" in name else 0.02)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.h:
            x = block(x)
        return F.linear(self.ln_f(x), self.wte.weight)


def next_token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


class Training:
    capturable = False

    def __init__(self, workload, weights, batches):
        self.workload, self.on_gpu = workload, workload.device == "cuda"
        self.others_bytes = torch.cuda.memory_allocated() if self.on_gpu else 0
        with torch.device(workload.device):
            self.model = GPT(workload)
        if weights is not None:
            self.model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(
            self.parameters, LR, BETAS, EPS, WEIGHT_DECAY, fused=True, capturable=self.capturable
        )
        self.batches = itertools.cycle([torch.tensor(batch, device=workload.device) for batch in batches])
        self.loss_function = next_token_loss
        self.steps = 0

    def train(self, batch):
        # A CUDA graph cannot hold autocast's cache, which saves nothing here: each weight is cast once.
        with torch.autocast(self.workload.device, torch.bfloat16, self.workload.bfloat16, cache_enabled=False):
            loss = self.loss_function(self.model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, MAX_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    def run(self, batch):
        return self.train(batch)

    def step(self):
        if self.steps == 1 and self.on_gpu:
            torch.cuda.reset_peak_memory_stats()  # The first step also holds what the compiler tunes on.
        self.steps += 1
        return self.run(next(self.batches))

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def peak_bytes(self):
        """Right only until another PyTorch contender runs, since they share one counter."""
        return torch.cuda.max_memory_allocated() - self.others_bytes


class CompiledTraining(Training):
    def __init__(self, workload, weights, batches):
        super().__init__(workload, weights, batches)
        self.loss_function = torch.compile(next_token_loss, dynamic=False)


class GraphedTraining(CompiledTraining):
    """The first steps warm up on the stream that then captures. They are real steps, so losses stay comparable."""

    capturable = True
    warm_up_steps = 3

    def __init__(self, workload, weights, batches):
        super().__init__(workload, weights, batches)
        self.batch = torch.tensor(batches[0], device=workload.device)
        self.stream = torch.cuda.Stream()
        self.graph = self.loss = None

    def run(self, batch):
        self.batch.copy_(batch)
        if self.steps <= self.warm_up_steps:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                loss = self.train(self.batch)
            torch.cuda.synchronize()
            return loss
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            # Relaxed, so that memory which another library frees meanwhile does not spoil the capture.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="relaxed"):
                self.loss = self.train(self.batch)
        self.graph.replay()
        return self.loss
