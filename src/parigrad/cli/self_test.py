"""The program that tests a GPU for `backends/self_test.py`: kernels of each main kind, against NumPy in float64."""

import faulthandler
import gc
import json
import math
import os
import sys
from typing import Any

import numpy as np

import parigrad as pg
from parigrad.backends import available, backend_for
from parigrad.backends.self_test import RETRY_SECONDS, TIMEOUT_SECONDS, Verdict
from parigrad.nn import functional as F

_TOLERANCE = 1e-4  # Of results near 1. Rounding in float32 gives a hundredth of it, and in TF32 ten times as much.


def _inputs() -> dict[str, np.ndarray]:
    """The sizes are odd, and need several subgroups and tiles."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((37, 300), np.float32)
    edges = np.array([np.nan, np.inf, -np.inf, 1e-20, 1 + 3 * 2.0**-9, -7], np.float32)
    q, k, v = generator.standard_normal((3, 1, 40, 1, 8), np.float32)
    return {"x": x, "y": x[::-1].T / 16, "edges": edges, "rows": generator.integers(0, 5, 37), "q": q, "k": k, "v": v}


def _softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def _in_common(xp: Any, x: Any, y: Any, edges: Any, rows: Any, **_: Any) -> dict[str, Any]:
    """What is written alike for NumPy and for parigrad."""
    return {
        "arithmetic": xp.tanh(x[1]) / xp.sqrt(x[2] * x[2] + 1),
        "NaN, infinity and bfloat16": xp.maximum(edges, -1).astype(pg.bfloat16).astype(edges.dtype),
        "64-bit integers": (rows * 3_000_000_019 >> 7) % 256,
        "softmax": _softmax(xp, x) * 300,
        "column sums": xp.sum(x, axis=0),
        "cumulative sums": xp.cumsum(x[0], axis=0),
        "matmul": x @ y,
    }


def _on_device(given: dict[str, pg.Array]) -> dict[str, pg.Array]:
    return _in_common(pg, **given) | {
        "scatter": pg.scatter_add(given["x"][:5], given["rows"], given["x"]),
        "attention": F.attention(given["q"], given["k"], given["v"], causal=True),
    }


def _expected(given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in given.items()}
    np.add.at(scattered := wide["x"][:5].copy(), given["rows"], wide["x"])
    q, k, v = (wide[name][0, :, 0] for name in "qkv")
    weights = _softmax(np, np.where(np.tri(len(q)), q @ k.T / math.sqrt(q.shape[1]), -np.inf))
    return _in_common(np, **wide) | {"scatter": scattered, "attention": (weights @ v)[None, :, None]}


def wrong_results(device: str) -> list[str]:
    given = _inputs()
    with pg.default_device(device):
        found = pg.compile(_on_device)({name: pg.asarray(x) for name, x in given.items()})
    return [
        name
        for name, right in _expected(given).items()
        if not np.allclose(found[name].numpy(), right, _TOLERANCE, _TOLERANCE, equal_nan=True)
    ]


def verdict_on(device: str) -> Verdict:
    """A GPU that is full, or that another process holds, may be free at the next start."""
    lifetime = 0.0
    try:
        backend_for(available(device))
        lifetime = RETRY_SECONDS
        wrong = wrong_results(device)
    except Exception as error:
        reason = " ".join((str(error) if isinstance(error, pg.Error) else repr(error)).split())
        return Verdict(reason[:300].rstrip("."), 0 if isinstance(error, MemoryError) else lifetime)
    return Verdict(f"it gave wrong results for {'; '.join(wrong)}" if wrong else None, math.inf)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(2 * TIMEOUT_SECONDS, exit=True)  # In case whoever waits for it is killed.
    gc.disable()
    print(f"\n{json.dumps(verdict_on(sys.argv[1]))}", flush=True)
    os._exit(0)  # Drivers are slow to shut down, and some crash in it.
