"""RWKV-7's channel mix and recurrence, forward and backward."""

import time
from functools import partial

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from benchmarks.contenders import COMPILED, EAGER, GRAPHED, JAX
from benchmarks.results import OURS, Result
from benchmarks.rows.arrays import Contender, _repeat
from benchmarks.timing import take_turns

FLA, GRAPHED_FLA = "fla-core", "fla-core in a CUDA graph"
_TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}
_FORWARD_RUNS = 20
_MIX_SIZES, _WKV7_SHAPE = (8, 512, 768, 3072), (8, 1024, 12, 64)


def _parigrad(function, arrays, device, dtype):
    """In `arrays`, the cotangent comes last."""

    @pg.compile
    def both(*inputs):
        out, pullback = pg.vjp(function, *inputs[:-1])
        return out, *pullback(inputs[-1])

    return Contender(partial(both, *(pg.asarray(x, getattr(pg, dtype), device=device) for x in arrays)), pg.eval)


def _torch(function, arrays, device, dtype, compiled=False, graphed=False):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    *inputs, cotangent = (torch.tensor(x, device=device, dtype=getattr(torch, dtype)) for x in arrays)
    inputs = [x.requires_grad_() for x in inputs]
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)

    def both():
        out = function(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, cotangent)

    def replay():
        graph.replay()
        return results

    if graphed:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                both()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            results = both()
        replay.inputs = inputs, cotangent  # The graph holds only their addresses.
    wait = (lambda _: None) if device == "cpu" else (lambda _: torch.cuda.synchronize())
    return Contender(replay if graphed else both, wait, lambda x: x.float().cpu().numpy())


def _jax(function, arrays, device, dtype):
    import jax

    @jax.jit
    def both(*inputs):
        out, pullback = jax.vjp(function, *inputs[:-1])
        return out, *pullback(inputs[-1])

    inputs = [jax.numpy.array(x, dtype) for x in arrays]
    return Contender(lambda: jax.block_until_ready(both(*inputs)))


def _compare(title, makers, arrays, device, dtype, timing):
    result, runs, answers = Result(f"{title}, forward and backward, {dtype}"), {}, {}
    for name, make in makers.items():
        with result.attempt(name):
            contender = make(arrays, device, dtype)
            answers[name] = [contender.fetch(x).astype(np.float32) for x in contender.start()]
            runs[name] = partial(_repeat, contender)
    for outputs in zip(*answers.values(), strict=True):
        result.check_agreement(dict(zip(answers, outputs, strict=True)), _TOLERANCES[dtype])
    answers.clear()
    take_turns(result, runs, **{"rounds": 5} | timing)
    return result


def _torch_mix(x, x_prev, mix, key, value):
    import torch

    shifted = torch.cat([x_prev[:, None], x[:, :-1]], 1)
    return torch.relu((x + (shifted - x) * mix) @ key).square() @ value


def _jax_mix(x, x_prev, mix, key, value):
    import jax

    shifted = jax.numpy.concatenate([x_prev[:, None], x[:, :-1]], 1)
    return jax.nn.relu((x + (shifted - x) * mix) @ key) ** 2 @ value


_MIX_PEERS = {
    EAGER: partial(_torch, _torch_mix),
    COMPILED: partial(_torch, _torch_mix, compiled=True),
    GRAPHED: partial(_torch, _torch_mix, compiled=True, graphed=True),
    JAX: partial(_jax, _jax_mix),
}


def _forward_with_uploads(title, inputs, device):
    def run():
        pg.eval(F.channel_mix(*(pg.asarray(x, device=device) for x in inputs)))

    result = Result(f"{title}, forward with uploads")
    with result.attempt(OURS):
        run()
        start = time.perf_counter()
        for _ in range(_FORWARD_RUNS):
            run()
        seconds = result.figures[OURS] = (time.perf_counter() - start) / _FORWARD_RUNS
        result.workload += f": {inputs[0][..., 0].size / seconds:,.0f} tokens a second"
    return result


def _mix_arrays(sizes):
    (batch, length, width, hidden), uniform = sizes, np.random.default_rng(0).uniform
    shapes = sizes[:3], (batch, width), width, (width, hidden), (hidden, width), (batch, length, width)
    bounds = 1, 1, 0.5, 0.3, 0.3, 1
    return [uniform(-bound, bound, shape).astype(np.float32) for shape, bound in zip(shapes, bounds, strict=True)]


def _mix_dtypes(device):
    return ["float32"] if device == "cpu" else list(_TOLERANCES)


def channel_mix(device, peers, sizes=_MIX_SIZES, names=None, **timing):
    arrays = _mix_arrays(sizes)
    names = names or ((EAGER, COMPILED, JAX) if device == "cpu" else (EAGER, GRAPHED))
    makers = {OURS: partial(_parigrad, F.channel_mix)} | {name: _MIX_PEERS[name] for name in names if peers}
    for dtype in _mix_dtypes(device):
        yield _compare(f"channel_mix {sizes}", makers, arrays, device, dtype, timing)
    yield _forward_with_uploads(f"channel_mix {sizes}", arrays[:-1], device)


def channel_mix_calls(device, sizes=_MIX_SIZES):
    arrays = _mix_arrays(sizes)
    for dtype in _mix_dtypes(device):
        yield f"channel_mix {sizes}, {dtype}", _parigrad(F.channel_mix, arrays, device, dtype).start


def _our_wkv7(*inputs):
    return F.wkv7(*inputs)[0]


def _fla(*inputs):
    from fla.ops.rwkv7 import chunk_rwkv7

    return chunk_rwkv7(*inputs, lower_bound=-0.61)[0]  # The model's bound on `w` allows its fastest kernels.


def _wkv7_arrays(shape):
    generator = np.random.default_rng(0)
    r, k, v, unit, cotangent = generator.standard_normal((5, *shape), np.float32)
    unit /= np.linalg.norm(unit, axis=-1, keepdims=True)
    w, rate = generator.random((2, *shape), np.float32)
    return [r, -0.6 * w, k, v, -unit, unit * rate, cotangent]


def wkv7(peers, shape=_WKV7_SHAPE, device="cuda", **timing):
    makers = {OURS: partial(_parigrad, _our_wkv7)}
    if peers:
        makers |= {FLA: partial(_torch, _fla), GRAPHED_FLA: partial(_torch, _fla, graphed=True)}
    yield _compare(f"wkv7 {shape}", makers, _wkv7_arrays(shape), device, "bfloat16", timing)


def wkv7_calls(shape=_WKV7_SHAPE, device="cuda"):
    yield f"wkv7 {shape}, bfloat16", _parigrad(_our_wkv7, _wkv7_arrays(shape), device, "bfloat16").start
