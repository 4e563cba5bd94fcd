"""Optimizers, learning-rate schedules and gradient clipping."""

from parigrad.optim.clipping import clip_grad_norm
from parigrad.optim.muon import Muon
from parigrad.optim.optimizer import Optimizer
from parigrad.optim.rules import SGD, Adam, AdamW
from parigrad.optim.schedules import cosine, linear

__all__ = ["SGD", "Adam", "AdamW", "Muon", "Optimizer", "clip_grad_norm", "cosine", "linear"]


def __dir__() -> list[str]:
    return __all__
