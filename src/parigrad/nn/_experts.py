"""A mixture of experts."""

import math
from typing import Any

from parigrad.arrays import creation, random
from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node
from parigrad.arrays.sorting import topk
from parigrad.core.dtypes import float32, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.shapes import as_shape
from parigrad.nn import functional as F
from parigrad.nn.layers import Linear
from parigrad.nn.module import Module


class MixtureOfExperts(Module):
    """A router sends each token to its `top_k` best SwiGLU experts, and mixes their outputs by its softmax over those.

    `gate` and `up` are [experts, width, hidden], and `down` is [experts, hidden, width]. No token is ever dropped.
    """

    def __init__(
        self, width: int, hidden: int, num_experts: int, top_k: int = 2, *, device: str | None = None, dtype: Any = None
    ) -> None:
        self.width, self.hidden, self.num_experts, self.top_k = as_shape((width, hidden, num_experts, top_k))
        if not 1 <= top_k <= num_experts:
            raise ArgumentError(f"MixtureOfExperts: top_k must be from 1 to num_experts ({num_experts}), not {top_k}.")

        def matrices(rows: int, columns: int) -> Array:
            bound, kind = 1 / math.sqrt(max(rows, 1)), float32 if dtype is None else dtype
            return random.uniform((num_experts, rows, columns), -bound, bound, device=device, dtype=kind)

        self.router = Linear(width, num_experts, bias=False, device=device, dtype=dtype)
        self.gate, self.up, self.down = matrices(width, hidden), matrices(width, hidden), matrices(hidden, width)

    def forward(self, x: Array, return_balance_loss: bool = False) -> Any:
        """With `return_balance_loss`, gives `(output, loss)`. That loss is 1 if the experts are used evenly."""
        tokens = math.prod(x.shape[:-1])
        logits = self.router(x).reshape((tokens, self.num_experts))
        logits = logits.astype(widened(logits.dtype))
        best, chosen = topk(logits, self.top_k)
        experts = chosen.reshape((tokens * self.top_k,))
        repeated = as_node(x, logits.device).reshape((tokens, 1, self.width))
        repeated = repeated.broadcast_to((tokens, self.top_k, self.width))
        rows = Array(repeated.reshape((experts.size, self.width)))
        hidden = F.silu(F.grouped_matmul(rows, self.gate, experts)) * F.grouped_matmul(rows, self.up, experts)
        outputs = F.grouped_matmul(hidden, self.down, experts).reshape(repeated.shape)
        output = (outputs * F.softmax(best, -1)[..., None]).sum(1).astype(outputs.dtype).reshape(x.shape)
        return (output, self._balance_loss(logits, experts)) if return_balance_loss else output

    def _balance_loss(self, logits: Array, experts: Array) -> Array:
        """The Switch Transformer's: each expert's share of the rows times its mean probability, summed and scaled."""
        uses = (experts[:, None] == creation.arange(self.num_experts, device=experts.device)).astype(logits.dtype)
        return (uses.mean(0) * F.softmax(logits, -1).mean(0)).sum() * self.num_experts
