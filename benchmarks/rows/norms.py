"""A residual add with RMS norm, forward and backward: eight passes over an array of the activations' size.

The backward pass starts from a stored sum, as it does in a model, so no library can merge it with the forward pass.
"""

from functools import partial

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import COMPILED, EAGER, GRAPHED, JAX
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns

LIGER, EPS = "Liger in a CUDA graph", 1e-5
CPU_SHAPES, GPU_SHAPES = [(4096, 768)], [(4096, 768), (16384, 4096)]


# Each maker gives `start()`, which begins the work and gives (y, s, dx, dw); `wait(results)`; and `fetch(array)`.
def _parigrad(data, device):
    def both_ways(x, residual, weight, total, of_out, of_total):
        for_x, for_weight = pg.vjp(partial(F.rms_norm, eps=EPS), total, weight)[1](of_out)
        return *F.add_rms_norm(x, residual, weight, eps=EPS), for_x + of_total, for_weight

    @pg.compile
    def in_place():  # As a CUDA graph of the peers does, it writes where it wrote before.
        for result, value in zip(results, both_ways(*inputs), strict=True):
            result[...] = value

    x, residual, weight, *grads = (
        pg.asarray(values, device=device).astype(pg.float32 if device == "cpu" else pg.bfloat16) for values in data
    )
    pg.eval(inputs := (x, residual, weight, x + residual, *grads))
    results = [pg.zeros_like(like) for like in (x, x, x, weight)]
    start = partial(pg.compile(both_ways), *inputs) if device == "cpu" else lambda: in_place() or results
    return start, lambda _: pg.synchronize(device), lambda x: np.asarray(x.astype(pg.float32))


def graphed(start):
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            start()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        results = start()
    return lambda inputs=start: graph.replay() or results  # The graph reads the arrays that `start` keeps alive.


def _torch(data, device, name=EAGER):
    import torch

    def forward(x, residual, weight):
        total = x + residual
        return torch.nn.functional.rms_norm(total, weight.shape, weight, EPS), total

    def start():
        leaves = [array.detach().requires_grad_() for array in (x, residual, weight)]
        outputs = forward(*leaves)
        return *outputs, *torch.autograd.grad(outputs, leaves[::2], grads)

    if name == LIGER:
        from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

        def forward(*arrays):
            return LigerFusedAddRMSNormFunction.apply(*arrays, EPS)
    elif name != EAGER:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    x, residual, weight, *grads = (torch.tensor(values, device=device).to(dtype) for values in data)
    return (
        start if device == "cpu" else graphed(start),
        lambda _: device == "cpu" or torch.cuda.synchronize(),
        lambda x: x.detach().float().cpu().numpy(),
    )


def _jax(data, device):
    import jax

    def norm(total, weight):
        return total * jax.lax.rsqrt((total * total).mean(-1, keepdims=True) + EPS) * weight

    @jax.jit
    def both_ways(x, residual, weight, total, of_out, of_total):
        for_x, for_weight = jax.vjp(norm, total, weight)[1](of_out)
        return norm(x + residual, weight), x + residual, for_x + of_total, for_weight

    x, residual, weight, *grads = map(jax.numpy.array, data)
    start = partial(both_ways, x, residual, weight, x + residual, *grads)
    return lambda: jax.block_until_ready(start()), lambda _: None, np.asarray


_PEERS = {JAX: _jax} | {name: partial(_torch, name=name) for name in (EAGER, COMPILED, GRAPHED, LIGER)}


def repeat(start, wait, count):
    for _ in range(count):
        results = start()
    wait(results)


def _data(shape):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(size, np.float32) for size in (shape, shape, shape[1], shape, shape)]


def _title(shape):
    return f"add and RMS norm, forward and backward, {list(shape)}"


def run(device, shapes, peers, names=None, **timing):
    names = names or ((EAGER, COMPILED, JAX) if device == "cpu" else (GRAPHED, LIGER))
    makers = {OURS: _parigrad} | {name: _PEERS[name] for name in names if peers}
    for shape in shapes:
        data, result, runs, answers = _data(shape), Result(_title(shape)), {}, {}
        for name, make in makers.items():
            with result.attempt(name):
                start, wait, fetch = make(data, device)
                answers[name], runs[name] = [fetch(array[-4096:]) for array in start()], partial(repeat, start, wait)
        for part in range(4):
            result.check_agreement({name: x[part] for name, x in answers.items()}, 1e-4 if device == "cpu" else 3e-2)
        take_turns(result, runs, **{"rounds": 5, "turn_seconds": 0.15} | timing)
        yield result


def calls(device, shapes):
    for shape in shapes:
        yield _title(shape), partial(_parigrad(_data(shape), device)[0])
