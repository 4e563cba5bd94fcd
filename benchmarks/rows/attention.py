"""Attention, forward and backward, against each of PyTorch's fused kernels in a CUDA graph."""

from functools import partial
from typing import NamedTuple

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.results import OURS, Result
from benchmarks.rows.norms import graphed, repeat
from benchmarks.timing import take_turns

KERNELS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention": "FLASH_ATTENTION", "memory-efficient": "EFFICIENT_ATTENTION"}
_TOKENS, _MODEL_WIDTH = 16384, 1024


class Case(NamedTuple):
    width: int
    length: int
    causal: bool = False
    dropout: float = 0.0
    mask: str = ""  # "padding" hides each sequence's last keys. A "bias" is shared by the batch, and may be "learned".

    def __str__(self):
        extras = [*["causal"] * self.causal, *["dropout"] * bool(self.dropout), *[self.mask] * bool(self.mask)]
        return ", ".join([f"attention, forward and backward, heads of {self.width}, length {self.length}", *extras])


WIDTHS = [Case(width, length, True) for width in (64, 80, 128, 256) for length in (1024, 4096, 16384)]
OPTIONS = [
    Case(width, 1024, False, dropout, mask)
    for width in (64, 128)
    for dropout, mask in ((0.1, ""), (0, "padding"), (0.1, "padding"), (0, "bias"), (0, "learned bias"))
]


def data(case):
    """q, k, v and the output's gradient as [batch, length, heads, width], and the mask."""
    generator, batch, heads = np.random.default_rng(0), _TOKENS // case.length, _MODEL_WIDTH // case.width
    values = generator.standard_normal(_TOKENS * _MODEL_WIDTH // 16, np.float32)
    arrays = [np.resize(values[n + 1 :], (batch, case.length, heads, case.width)) for n in range(4)]
    if case.mask == "padding":
        return arrays, np.arange(case.length) < generator.integers(case.length // 2, case.length, (batch, 1, 1, 1))
    return arrays, np.resize(values, (1, heads, case.length, case.length)) if case.mask else None


# Each maker gives `start()`, which begins the work and gives the output and the gradients; `wait`; and `fetch(array)`.
def ours(case, arrays, mask):
    def both_ways(of_out, *inputs):
        def attend(q, k, v, learned=mask):
            return F.attention(q, k, v, mask=learned, causal=case.causal, dropout=case.dropout)

        out, pullback = pg.vjp(attend, *inputs)
        return out, *pullback(of_out)

    @pg.compile
    def in_place():  # As a CUDA graph of the peers does, it writes where it wrote before.
        for result, value in zip(results, both_ways(of_out, *inputs), strict=True):
            result[...] = value

    *inputs, of_out = (pg.asarray(x, device="cuda").astype(pg.bfloat16) for x in arrays)
    if mask is not None:
        mask = pg.asarray(mask, device="cuda").astype(pg.bool_ if case.mask == "padding" else pg.bfloat16)
    inputs += [mask] * (case.mask == "learned bias")
    pg.eval(inputs, of_out, mask, results := [pg.zeros_like(like) for like in (of_out, *inputs)])
    return lambda: in_place() or results, lambda _: pg.synchronize("cuda"), lambda x: np.asarray(x.astype(pg.float32))


def _torch(kernel, case, arrays, mask):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def start():
        leaves = [x.detach().requires_grad_() for x in (*inputs, *[mask] * (case.mask == "learned bias"))]
        q, k, v = (x.transpose(1, 2) for x in leaves[:3])
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, [*leaves, mask][3], case.dropout, case.causal)
        return out.transpose(1, 2), *torch.autograd.grad(out, leaves, of_out.transpose(1, 2))

    *inputs, of_out = (torch.tensor(x, device="cuda").bfloat16() for x in arrays)
    if mask is not None:
        mask = torch.tensor(mask, device="cuda").to(torch.bool if case.mask == "padding" else torch.bfloat16)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        return graphed(start), lambda _: torch.cuda.synchronize(), lambda x: x.detach().float().cpu().numpy()


def _peers(case):
    """FlashAttention takes no mask, and cuDNN gives no gradient of one."""
    lacking = {"FlashAttention": bool(case.mask), "cuDNN": case.mask == "learned bias"}
    return {name: partial(_torch, kernel) for name, kernel in KERNELS.items() if not lacking.get(name)}


def run(cases, peers, **timing):
    for case in cases:
        inputs, result, runs, answers = data(case), Result(str(case)), {}, {}
        for name, make in ({OURS: ours} | (_peers(case) if peers else {})).items():
            with result.attempt(name):
                start, wait, fetch = make(case, *inputs)
                answers[name], runs[name] = [fetch(array[-1, :64]) for array in start()], partial(repeat, start, wait)
        for part in range(0 if case.dropout else 4 + (case.mask == "learned bias")):  # Each drops other weights.
            result.check_agreement({name: x[part] for name, x in answers.items()}, 3e-2)
        take_turns(result, runs, **{"rounds": 5, "turn_seconds": 0.15} | timing)
        yield result


def calls(cases):
    """Two sequences of the shortest length, since the checker works out every score in float64."""
    for case in cases:
        if case.length == cases[0].length:
            arrays, mask = data(case)
            yield str(case), partial(ours(case, [x[:2] for x in arrays], None if mask is None else mask[:2])[0])
