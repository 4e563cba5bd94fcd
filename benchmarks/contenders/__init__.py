"""The same GPT training step in each library. Each is imported only when it is asked for.

A contender has `step()`, which trains on the next batch and gives the loss without waiting for it, and `wait()`.
On a GPU it also has `peak_bytes()`, the most device memory that it has held.
"""

import importlib

from benchmarks.results import OURS

EAGER, COMPILED, GRAPHED, JAX = "PyTorch eager", "torch.compile", "torch.compile in a CUDA graph", "jax.jit"
FLOAT64 = "NumPy in float64"

_CONTENDERS = {
    OURS: ("gpt_parigrad", "Training"),
    EAGER: ("gpt_torch", "Training"),
    COMPILED: ("gpt_torch", "CompiledTraining"),
    GRAPHED: ("gpt_torch", "GraphedTraining"),
    JAX: ("gpt_jax", "Training"),
    FLOAT64: ("gpt_numpy", "Training"),
}


def make_training(name, workload, weights, batches):
    """With `weights=None`, the library draws its own."""
    module, kind = _CONTENDERS[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(workload, weights, batches)
