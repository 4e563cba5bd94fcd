"""The symbolic sizes of a graph's inputs, as our run-time sizes."""

from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from parigrad.core.sizes import Values, hint, variable


def _numbers(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else (value,)


class InputSizes:
    """Each symbol is a variable, and so is a formula whose symbols no input shows alone."""

    def __init__(self, fakes: Sequence[Any]) -> None:
        self._expressions = [[n.node.expr if isinstance(n, torch.SymInt) else None for n in _numbers(x)] for x in fakes]
        places = {
            expression: (number, axis)
            for number, each in enumerate(self._expressions)
            for axis, expression in enumerate(each)
            if expression is not None and expression.free_symbols
        }
        symbols = {x for x in places if isinstance(x, sympy.Symbol)}
        self._places = {x: place for x, place in places.items() if x in symbols or not x.free_symbols <= symbols}
        self._formulas = {x: PythonPrinter().doprint(x) for x in places if x not in self._places}

    def values(self, inputs: Sequence[Any]) -> Values:
        return tuple([_numbers(inputs[number])[axis] for number, axis in self._places.values()])

    def fixed_part(self, inputs: Sequence[Any]) -> Hashable:
        """What a trace takes as it is: sizes below 2, and all that is not symbolic."""
        return tuple(min(n, 2) for n in self.values(inputs)), *(
            n
            for x, expressions in zip(inputs, self._expressions, strict=True)
            for n, expression in zip(_numbers(x), expressions, strict=True)
            if expression is None
        )

    def general(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """For each input, its shape, or itself alone. The `Assumptions` for these inputs must be active."""
        values = zip(self._places, self.values(inputs), strict=True)
        sizes = {x: n if n < 2 else variable(number) for number, (x, n) in enumerate(values)}
        names = {**SYMPY_INTERP, **{str(x): size for x, size in sizes.items()}}
        sizes |= {x: eval(text, names) for x, text in self._formulas.items()}
        general = [
            [sizes.get(expression, n) for n, expression in zip(_numbers(x), expressions, strict=True)]
            for x, expressions in zip(inputs, self._expressions, strict=True)
        ]
        assert [list(map(hint, each)) for each in general] == [list(_numbers(x)) for x in inputs]
        return general
