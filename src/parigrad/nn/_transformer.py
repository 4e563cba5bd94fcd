"""Transformer layers and their stacks, with PyTorch's names and arguments."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from parigrad.arrays.array import Array
from parigrad.nn._activations import Dropout
from parigrad.nn._multihead import MultiheadAttention
from parigrad.nn.containers import ModuleList
from parigrad.nn.functional._transformer import Activation, as_activation
from parigrad.nn.layers import LayerNorm, Linear
from parigrad.nn.module import Module


class _TransformerLayer(Module):
    """Residual blocks, each with a numbered norm and dropout: one for each attention, and then the feed-forward one."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        where: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **where))
        self.linear1 = Linear(d_model, dim_feedforward, **where)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **where)
        for number in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, **where))
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.activation, self.norm_first = as_activation(type(self).__name__, activation), norm_first

    def _attend(self, name: str, memory: Array | None, mask: Any, padding: Any, is_causal: bool, x: Array) -> Array:
        source = x if memory is None else memory
        return getattr(self, name)(x, source, source, padding, False, mask, is_causal=is_causal)[0]

    def _feed_forward(self, x: Array) -> Array:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _through(self, x: Array, *attentions: tuple[Array | None, Any, Any, bool]) -> Array:
        blocks: list[Callable[[Array], Array]] = [
            functools.partial(self._attend, name, *given)
            for name, given in zip(self._attentions, attentions, strict=True)
        ]
        for number, block in enumerate([*blocks, self._feed_forward], 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return x


class TransformerEncoderLayer(_TransformerLayer):
    _attentions = ("self_attn",)

    def forward(
        self, src: Array, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Array:
        return self._through(src, (None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_TransformerLayer):
    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Array:
        own = None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        return self._through(tgt, own, (memory, memory_mask, memory_key_padding_mask, memory_is_causal))


class _Stack(Module):
    """Copies of one layer, which therefore start with equal weights."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Array, *args: Any, **options: Any) -> Array:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """The last two choose among PyTorch's code paths, and change nothing here."""
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Array, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Array:
        return self._through(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Array,
        memory: Array,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Array:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
