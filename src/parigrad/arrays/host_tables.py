"""Arrays that NumPy works out from a few numbers, which may change between the calls of a compiled function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parigrad.arrays.scopes import host_input
from parigrad.core.devices import Device
from parigrad.core.dtypes import as_dtype
from parigrad.core.shapes import Shape
from parigrad.core.sizes import as_number
from parigrad.core.symbols import Symbol, later, plain
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.runtime.evaluate import upload


class HostTable:
    """Gives the present call's table. Unlike other inputs from the host, it stands for a constant of a plain trace."""

    def __init__(self, table: Symbol) -> None:
        self._get = later(table)

    def __call__(self) -> np.ndarray:
        return self._get()


def host_table(function: Callable[..., np.ndarray], *numbers: Any, device: Device, shape: Shape | None = None) -> Node:
    """`function(*numbers)`, which must be pure. It needs a `shape` if that may have run-time sizes."""
    numbers = tuple(map(as_number, numbers))
    symbol = next((x for x in numbers if type(x) is Symbol), None)
    table = function(*numbers) if symbol is None else symbol.formulas.step(function, *numbers)
    if type(table) is not Symbol:
        return upload(table, device)
    values = plain(table)
    return host_input(HostTable(table), ArrayType(shape or values.shape, as_dtype(values.dtype)), device)
