"""Dropout of attention weights, as ops/dropout.py describes it. Each head's queries are rows, and its keys columns."""

from typing import Any

from parigrad.graph.op import Node
from parigrad.ops.dropout import seeds, survives
from parigrad.ops.elementwise import WHERE


def dropout_arguments(key: Node, rate: float, q: Node, k: Node) -> dict[str, Any]:
    """The op's operands and attribute, for arrays of [batch, length, heads, width]."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    query_seeds, key_seeds = seeds(key, (batch, heads, queries), (batch, heads, keys))
    return {"query_seeds": query_seeds, "key_seeds": key_seeds, "dropout": rate}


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
