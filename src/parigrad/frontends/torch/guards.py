"""The input sizes for which an exported graph holds, from the conditions that PyTorch met as it traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

SizeGuard = Callable[[Sequence[int]], bool]
_MAX_TERMS = 24  # In one quotient or remainder. A stack of strided convolutions has about half as many.


@functools.lru_cache(4096)
def _tangled_symbols(size: Any) -> frozenset[Any]:
    if size.is_Add or size.is_Mul or size.is_Pow:
        return frozenset().union(*map(_tangled_symbols, size.args))
    return frozenset(size.free_symbols if len(list(sympy.preorder_traversal(size))) > _MAX_TERMS else ())


class SimpleSizes(torch.overrides.TorchFunctionMode):
    """Fixes the input sizes from which the model derives ever longer formulas, as by padding to whole windows at each
    stage. PyTorch would spend hours on simplifying them."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._sizes = [size for x in inputs for size in x.shape if isinstance(size, torch.SymInt)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for size in result.shape if isinstance(result, torch.Tensor) else ():
            if isinstance(size, torch.SymInt) and (tangled := _tangled_symbols(size.node.expr)):
                for given in self._sizes:
                    if given.node.expr.free_symbols & tangled:
                        int(given)  # It adds a guard on the value.
        return result


def _conditions(shape_env: Any) -> list[Any]:
    """Those on sizes that depend on values are left out, since the graph itself checks them."""
    asserts = [check for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    found = [shape_env.replace(guard.expr) for guard in (*shape_env.guards, *asserts)]
    for symbol, bounds in shape_env.var_to_range.items():
        size = shape_env.replace(symbol)
        found += [sympy.Ge(size, bounds.lower, evaluate=False)] if isinstance(bounds.lower, sympy.Integer) else []
        found += [sympy.Le(size, bounds.upper, evaluate=False)] if isinstance(bounds.upper, sympy.Integer) else []
    return [condition for condition in found if condition.free_symbols and not free_unbacked_symbols(condition)]


def size_guard(traced: Sequence[Any], example: Sequence[int]) -> SizeGuard:
    """`traced` has the inputs' extents as the graph knows them, one after another, and `example` their values."""
    shape_env = next((size.node.shape_env for size in traced if isinstance(size, torch.SymInt)), None)
    extents = [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in traced]
    places = {extent: place for place, extent in enumerate(extents) if extent.is_Symbol}
    conditions = [] if shape_env is None else _conditions(shape_env)
    if any(not expression.free_symbols <= places.keys() for expression in (*extents, *conditions)):
        return lambda sizes: list(sizes) == list(example)
    text = PythonPrinter().doprint
    tests = [f"sizes[{place}] == {text(x)}" for place, x in enumerate(extents) if places.get(x) != place]
    least = 1 if torch.fx.experimental._config.backed_size_oblivious else 2  # PyTorch assumes so, and notes no guard.
    tests += [f"sizes[{place}] >= {least}" for place in places.values()]
    code = compile(" and ".join(f"({x})" for x in (*tests, *dict.fromkeys(map(text, conditions)), True)), "", "eval")
    return functools.partial(_holds, code, {text(symbol): place for symbol, place in places.items()})


def _holds(code: Any, places: dict[str, int], sizes: Sequence[int]) -> bool:
    try:
        return bool(eval(code, {**SYMPY_INTERP, "sizes": sizes, **{name: sizes[n] for name, n in places.items()}}))
    except ZeroDivisionError:
        return False
