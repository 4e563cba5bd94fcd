"""The table of rules, and PyTorch's type promotion, which many of them need."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from parigrad.core.dtypes import DType, is_complex, is_float, is_inexact
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.conversion import from_torch_dtype, to_torch_dtype

Rule = Callable[..., Any]

# A rule takes the op's arguments in the order of its schema, with our arrays and dtypes, and changes none of them.
RULES: dict[Any, Rule] = {}
# These rules also get the graph's `node`, whose fake tensors show PyTorch's strides and the shapes of its results.
TAKE_NODE: set[Any] = set()


def overloads(names: str) -> list[Any]:
    """`add.Tensor` is one overload, and `add` is all that take tensors and write to none of them."""
    found = []
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        base, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
        if packet is None:  # It came with a later version of PyTorch.
            continue
        ops = [getattr(packet, x) for x in packet.overloads() if overload in ("", x)]
        found += [op for op in ops if overload or _is_functional(op)]
    return found


def _is_functional(op: Any) -> bool:
    return not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name()) and "name" not in op._overloadname


def rule(names: str, takes_node: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(overloads(names), function))
        TAKE_NODE.update(overloads(names) if takes_node else ())
        return function

    return register


def refuse(what: str) -> pg.ArgumentError:
    return pg.ArgumentError(f"parigrad does not support {what}. Write that step in another way.")


def _category(dtype: DType) -> int:
    return 3 if is_complex(dtype) else 2 if is_float(dtype) else int(dtype is not pg.bool_)


@functools.cache
def _promoted_pair(a: DType, b: DType) -> DType:
    return from_torch_dtype(torch.promote_types(to_torch_dtype(a), to_torch_dtype(b)))


def default_float() -> DType:
    return from_torch_dtype(torch.get_default_dtype())


def _dtype_of(value: Any) -> DType:
    if isinstance(value, pg.Array):
        return value.dtype
    kinds = (bool, pg.bool_), (int, pg.int64), (complex, pg.complex64)
    return next((dtype for kind, dtype in kinds if isinstance(value, kind)), None) or default_float()


def result_type(*operands: Any) -> DType:
    """Arrays with axes decide, then those with none, then numbers. A later group counts only if of a higher kind."""
    groups: dict[int, DType] = {}
    for operand in operands:
        group, dtype = (int(not operand.ndim) if isinstance(operand, pg.Array) else 2), _dtype_of(operand)
        groups[group] = _promoted_pair(groups.get(group, dtype), dtype)
    result, *others = (groups[group] for group in sorted(groups))
    for dtype in others:
        if _category(dtype) > _category(result):
            result = pg.complex128 if result is pg.float64 else pg.complex64 if is_float(result) else dtype
    return result


def promoted(*operands: Any, floating: bool = False) -> list[Any]:
    """The arrays in their common dtype. Numbers stay as they are, unless there is no array or they are bools."""
    dtype = result_type(*operands)
    dtype = default_float() if floating and not is_inexact(dtype) else dtype
    has_array = any(isinstance(x, pg.Array) for x in operands)
    return [
        x.astype(dtype, copy=False)
        if isinstance(x, pg.Array)
        else (x if has_array and not isinstance(x, bool) else filled((), x, dtype))
        for x in operands
    ]


def held(number: Any, dtype: DType) -> Any:
    """What a Python number becomes in that dtype. An integer wraps, and a float rounds, perhaps to infinity."""
    if type(number) not in (int, float) or dtype is pg.int64 or is_complex(dtype):
        return number
    if not is_float(dtype):
        limits = pg.iinfo(dtype)
        return (number - limits.min) % (1 << limits.bits) + limits.min
    with np.errstate(over="ignore"):
        return float(np.float64(number).astype(dtype))


def filled(shape: Any, value: Any, dtype: DType | None = None) -> pg.Array:
    return pg.full(tuple(shape), value, _dtype_of(value) if dtype is None else dtype)


def cast(x: pg.Array, dtype: DType | None) -> pg.Array:
    if dtype is None:
        return x
    return (pg.real(x) if is_complex(x.dtype) and _category(dtype) in (1, 2) else x).astype(dtype, copy=False)


def for_each(axes: int, option: Any) -> Any:
    """ATen lets one number stand for every axis, and an empty list for the default."""
    return (tuple(option) * (axes // len(option)) if option else None) if isinstance(option, list) else option
