"""Rules for arithmetic on sizes, for the checks that PyTorch leaves in a graph, and for control flow."""

import math
import operator
from typing import Any

import torch

from parigrad.arrays.array import Array
from parigrad.arrays.masks import read_extent
from parigrad.core import sizes
from parigrad.core.dtypes import is_integer
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import RULES, rule

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_ lshift rshift getitem"
RULES.update({op: op for op in (*(getattr(operator, name) for name in _OPERATORS.split()), round)})
RULES.update({op: op for op in (math.ceil, math.floor, math.trunc, math.pow, math.sqrt)})
RULES.update({getattr(torch, f"_sym_{name}"): getattr(math, name) for name in ("sqrt", "log2", "sin", "cos")})
RULES[torch.sym_float] = lambda x: x * 1.0
RULES[torch.sym_int] = math.trunc
RULES[torch.sym_not] = operator.not_
RULES[torch.sym_ite] = lambda condition, a, b: a if condition else b
RULES[torch.sym_sum] = lambda *terms: sum(terms[0] if isinstance(terms[0], list) else terms)
RULES[torch.sym_max] = lambda a, b: sizes.maximum(a, b) if isinstance(a + b, int) else max(a, b) * 1.0
RULES[torch.sym_min] = lambda a, b: sizes.minimum(a, b) if isinstance(a + b, int) else min(a, b) * 1.0

rule("sym_size.int")(lambda x, dim: x.shape[dim])
rule("sym_numel")(lambda x: x.size)
rule("_assert_tensor_metadata")(lambda *args, **kwargs: None)  # The interpreter gives each result PyTorch's dtype.


@rule("_local_scalar_dense item")
def item(x: Array) -> Any:
    """An integer may be a size."""
    return read_extent("item", x._value) if is_integer(x.dtype) else x.item()


@rule("_assert_scalar _assert_async.msg")
def check(holds: Any, message: str) -> None:
    if isinstance(holds, pg.Array):  # Under `compile`, only an integer can be read.
        holds = item(holds.astype(pg.bool_).astype(pg.int32))
    if not holds:
        raise pg.ArgumentError(f"a check in the PyTorch model failed: {message}")


@rule("sym_constrain_range sym_constrain_range_for_size")
def check_range(size: int, *, min: int | None = None, max: int | None = None) -> None:
    check((min is None or size >= min) and (max is None or size <= max), f"a size must be from {min} to {max}.")


def cond(predicate: Any, if_true: Any, if_false: Any, operands: list[Any]) -> Any:
    if not isinstance(predicate, pg.Array):
        return (if_true if predicate else if_false)(*operands)
    return pg.cond(predicate.reshape(()).astype(pg.bool_), lambda: if_true(*operands), lambda: if_false(*operands))


RULES[torch.ops.higher_order.cond] = cond
