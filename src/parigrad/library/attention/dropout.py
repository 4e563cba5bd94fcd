"""Which attention weights dropout keeps, in a form that a kernel's inner loop can afford.

Threefry gives each query and each key of each head an odd 32-bit seed. A weight is kept if the product of its two
seeds, modulo 2**32, lies above a threshold. That is multiply-shift hashing with a new multiplier for each row. It costs
one multiplication for each weight, whichever way a tile lies, and the backward pass finds the same weights again.
"""

from typing import Any

from parigrad.graph.op import Node
from parigrad.ops.elementwise import WHERE
from parigrad.ops.random import RANDOM_WORDS


def dropout_arguments(key: Node, rate: float, q: Node, k: Node) -> dict[str, Any]:
    """The op's operands and attribute, for arrays of [batch, length, heads, width]."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    rows, columns = batch * heads * queries, batch * heads * keys
    seeds = RANDOM_WORDS(key, count=rows + columns) | 1  # An odd factor loses none of the other's bits.
    return {
        "query_seeds": seeds.slice(0, 0, rows).reshape((batch, heads, queries)),
        "key_seeds": seeds.slice(0, rows, columns).reshape((batch, heads, keys)),
        "dropout": rate,
    }


def survives(query_seed: Any, key_seed: Any, rate: float) -> Any:
    """For nodes, a kernel's values or NumPy's arrays."""
    return query_seed * key_seed > min(int(rate * 2**32), 2**32 - 1)


def survivors(query_seeds: Any, key_seeds: Any, dropout_mask: Any, rate: float | None) -> Any:
    """[..., queries, keys], for nodes or NumPy's arrays. `None` if there is no dropout."""
    if rate is None:
        return dropout_mask
    *leading, keys = key_seeds.shape
    return survives(query_seeds.reshape((*query_seeds.shape, 1)), key_seeds.reshape((*leading, 1, keys)), rate)


def survivor_scale(rate: float | None, dropout_scale: Any) -> Any:
    """From the op's two attributes, of which it has at most one."""
    return dropout_scale if rate is None else 1 / (1 - rate) if rate < 1 else 0.0


def after_dropout(
    x: Node,
    query_seeds: Node | None = None,
    key_seeds: Node | None = None,
    dropout_mask: Node | None = None,
    dropout: float | None = None,
    dropout_scale: float | Node | None = None,
    **_: Any,
) -> Node:
    """Weights [B,H,T,S], or their gradients."""
    kept = survivors(query_seeds, key_seeds, dropout_mask, dropout)
    return x if kept is None else WHERE(kept, x * survivor_scale(dropout, dropout_scale), 0)
