"""Modules and layers."""

from parigrad.nn import functional, init
from parigrad.nn.containers import ModuleList, Sequential
from parigrad.nn.layers import GELU, Dropout, Embedding, Identity, LayerNorm, Linear, ReLU, RMSNorm, Sigmoid, SiLU, Tanh
from parigrad.nn.module import Module

__all__ = [
    "GELU", "Dropout", "Embedding", "Identity", "LayerNorm", "Linear", "Module", "ModuleList", "RMSNorm", "ReLU",
    "Sequential", "SiLU", "Sigmoid", "Tanh", "functional", "init",
]  # fmt: skip
