"""References for the kernels of RWKV-7, with measured error bounds."""

import numpy as np

from parigrad.bounds.bounded import ErrorModel
from parigrad.bounds.recurrences import Exp, with_measured_bounds
from parigrad.bounds.references import reference_of
from parigrad.core.shapes import ceil_div
from parigrad.ir.specs import Call


def _by_time(x: np.ndarray, before: int, length: int) -> np.ndarray:
    """[B,T,H,D] as [length, B, H, D], with zeros around it."""
    return np.pad(x.swapaxes(0, 1), [(before, length - before - x.shape[1]), (0, 0), (0, 0), (0, 0)])


@reference_of("wkv_sweep", part_of="wkv7")
@with_measured_bounds
def _sweep(call: Call, model: ErrorModel, exp: Exp, *operands: np.ndarray) -> list[np.ndarray]:
    """As library/wkv/common.py describes. Place t + 1 of each sequence here holds time t."""
    w, v, state, b, k, a, *r = operands
    length, chunk, reverse = w.shape[1], call.attr("chunk"), call.attr("reverse")
    steps = ceil_div(length, chunk) * chunk
    decay = np.ones_like(_by_time(w, 1, steps + 2))
    decay[1 : length + 1] = exp(w).swapaxes(0, 1)
    v, b, k, a, *r = (_by_time(x, 1, steps + 2) for x in (v, b, k, a, *r))
    recalls, ys, kept, recalled = np.zeros_like(v), np.zeros_like(v), [], np.zeros_like(v[0])
    for step in range(-1, steps):
        if step >= 0 and step % chunk == 0 and call.attr("keeps"):
            kept.append(state)
        now = steps - 1 - step if reverse else step + 1
        of_decay, of_a = (now + 1, now) if reverse else (now, now + 1)
        state = state * decay[of_decay, :, :, None]
        state += np.stack([recalled, v[now]], -1) @ np.stack([b[of_decay], k[now]], -2)
        recalls[of_a] = recalled = (state @ a[of_a, ..., None])[..., 0]
        if r:
            ys[now] = (state @ r[0][now, ..., None])[..., 0]
    recalls, ys = (x[1 : length + 1].swapaxes(0, 1) for x in (recalls, ys))
    return [state, *([np.stack(kept[:: -1 if reverse else 1], 2), recalls] if kept else []), *[ys] * len(r)]


def _chunk_gradients(decay: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Sequences are [step, chunk, H, D] and states [chunk, H, D, D]. Gives the five gradients, stacked."""
    b, k, a, r, recalled, v, for_recalled, for_y, state, grad = operands
    states, grads = [state], np.zeros((5, *b.shape), b.dtype)
    for step in range(len(b)):
        added = np.stack([recalled[step], v[step]], -1) @ np.stack([b[step], k[step]], -2)
        states.append(states[-1] * decay[step, :, :, None] + added)
    for step in reversed(range(len(b))):
        if step < len(b) - 1:
            added = np.stack([for_recalled[step + 1], for_y[step]], -1) @ np.stack([a[step + 1], r[step]], -2)
            grad = grad * decay[step + 1, :, :, None] + added
        grads[0, step] = np.einsum("...ij,...ij->...j", grad, states[step]) * decay[step]
        pairs = (recalled, grad), (v, grad), (for_recalled, states[step]), (for_y, states[step + 1])
        for number, (row, matrix) in enumerate(pairs, 1):
            grads[number, step] = (row[step, :, :, None] @ matrix)[:, :, 0]
    return grads


@reference_of("wkv_columns", part_of="wkv7")
@with_measured_bounds
def _columns(call: Call, model: ErrorModel, exp: Exp, w: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
    (batch, length, heads, width), chunk = w.shape, call.attr("chunk")

    def in_chunks(x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, -length % chunk), (0, 0), (0, 0)]).reshape(-1, chunk, heads, width).swapaxes(0, 1)

    examples = []
    for n in range(batch):
        sequences, kept = [in_chunks(x[n]) for x in operands[:8]], [x[n].swapaxes(0, 1) for x in operands[8:]]
        grads = _chunk_gradients(exp(in_chunks(w[n])), *sequences, *kept)
        examples.append(grads.swapaxes(1, 2).reshape(5, -1, heads, width)[:, :length])
    return list(np.stack(examples, 1))
