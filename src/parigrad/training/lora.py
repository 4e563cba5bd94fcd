"""Low-rank adaptation: each linear layer stays as it is, and learns a correction that is a product of thin matrices."""

import math

from parigrad import nn
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.core.errors import ArgumentError
from parigrad.nn import functional as F


class LoRALinear(nn.Module):
    """`up` starts at zero, so that training starts from the layer as it was."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        (outputs, inputs), device = base.weight.shape, base.weight.device
        rank, bound = min(rank, outputs, inputs), 1 / math.sqrt(inputs)
        self.base = base
        self.down = random.uniform((rank, inputs), -bound, bound, device=device)
        self.up = zeros((outputs, rank), device=device)

    def forward(self, x: Array) -> Array:
        return self.base(x) + F.linear(F.linear(x, self.down), self.up)

    def correction(self) -> Array:
        """What merging adds to the layer's weight."""
        return self.up @ self.down


def adapt(model: nn.Module, rank: int) -> list[LoRALinear]:
    """Freezes the model, and wraps each of its linear layers but the one that gives the logits."""
    places = [
        (owner, name, layer)
        for owner in model.modules()
        for name, layer in owner.named_children()
        if isinstance(layer, nn.Linear) and name not in ("head", "lm_head")
    ]
    if rank > (most := max(min(layer.weight.shape) for _, _, layer in places)):
        raise ArgumentError(f"--lora {rank} is above the rank of every layer, at most {most}. Use less, such as 8.")
    model.freeze()
    adapters = [LoRALinear(layer, rank) for _, _, layer in places]
    for (owner, name, _), adapter in zip(places, adapters, strict=True):
        setattr(owner, name, adapter)
    return adapters
