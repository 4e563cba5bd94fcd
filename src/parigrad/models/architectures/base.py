"""What the architectures share: layers that wait for their weights, and the way to and from a checkpoint."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from parigrad import nn
from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.arrays.quantized import Quantized, dequantize
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.models.architectures.settings import Settings
from parigrad.models.kv_cache import State
from parigrad.nn import functional as F

_TANH_GELU = functools.partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


def activation(settings: Settings, name: str, default: str) -> Callable[[Array], Array]:
    return _ACTIVATIONS[settings.choice(name, *dict.fromkeys([default, *_ACTIVATIONS]))]


class UnloadedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.in_features, self.out_features = inputs, outputs
        self.weight, self.bias = zeros((outputs, inputs)), zeros(outputs) if bias else None


class UnloadedEmbedding(nn.Embedding):
    def __init__(self, rows: int, width: int) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = rows, width, None
        self.weight = zeros((rows, width))


class Slot(NamedTuple):
    """The place of one of a checkpoint's tensors."""

    owner: nn.Module
    attribute: str
    shape: Shape  # In the checkpoint.
    is_transposed: bool = False  # Whether the model holds the checkpoint's matrix transposed.

    @property
    def is_quantizable(self) -> bool:
        """Whether it may be a `Quantized`."""
        return self.attribute == "weight" and isinstance(self.owner, nn.Linear | nn.Embedding)


class Pretrained(nn.Module):
    """`model(tokens, kv_cache=None)` turns [batch, length] into logits [batch, length, vocabulary]."""

    vocabulary: int
    context: int | None  # The most tokens that it can read, if there is a limit.
    base_name = "model"  # Checkpoints of the model without its head leave this out of their names.
    lm_head: nn.Linear | None  # None if the embedding serves as the head too.

    def __init__(self, settings: Settings) -> None:
        self.config, self.generation_config = settings.config, dict[str, Any]()

    def new_states(self, batch: int, capacity: int) -> list[State]:
        """For a `KVCache` of up to `capacity` tokens in each row. They start as zeros."""
        raise NotImplementedError

    def slots(self) -> dict[str, Slot]:
        """Every tensor that a checkpoint must have, by its name there."""
        return {
            f"{path}.{name}": self._slot(module, name, value.shape)
            for path, module in self.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Array | Quantized)
        }

    def _slot(self, owner: nn.Module, attribute: str, shape: Shape) -> Slot:
        return Slot(owner, attribute, shape)

    def slot_name(self, stored: str) -> str | None:
        """The name in `slots` of a checkpoint's tensor. None for one that older programs saved and no model needs."""
        if stored.endswith(("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")):
            return None
        if stored == "lm_head.weight":
            return None if self.lm_head is None else stored
        return stored if stored.startswith(f"{self.base_name}.") else f"{self.base_name}.{stored}"

    @staticmethod
    def set_weight(slot: Slot, values: Array | Quantized) -> None:
        """Takes an array as the checkpoint has it, or a `Quantized` as [out, in], with its dtype and device."""
        shape = getattr(slot.owner, slot.attribute).shape
        wanted = shape if isinstance(values, Quantized) else slot.shape
        if values.shape != wanted:
            raise ShapeError(f"the tensor has shape {values.shape}, but the config needs {wanted}.")
        if isinstance(values, Quantized) and not slot.is_quantizable:
            values = dequantize(values)
        elif isinstance(values, Array):
            values = values.T if slot.is_transposed else values if values.shape == shape else values.reshape(shape)
        setattr(slot.owner, slot.attribute, values)

    def checkpoint(self) -> dict[str, Array]:
        """The weights with the names and shapes of a checkpoint, unpacked."""

        def stored(slot: Slot) -> Array:
            held: Any = getattr(slot.owner, slot.attribute)
            values = dequantize(held) if isinstance(held, Quantized) else held
            return values.T if slot.is_transposed else values.reshape(slot.shape)

        return {name: stored(slot) for name, slot in self.slots().items()}

    def _logits(self, x: Array, embedding: nn.Embedding) -> Array:
        return F.linear(x, embedding.weight) if self.lm_head is None else self.lm_head(x)
