"""Ops that bring values into a graph, or pass them on unchanged."""

from typing import Any

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, int64
from parigrad.core.shapes import Shape
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_op


def _typed_by_maker() -> ArrayType:
    raise AssertionError("a source has no inputs to take its type from")


CONSTANT = define_op("constant", "source", _typed_by_maker)
IOTA = define_op("iota", "source", _typed_by_maker)
DATA = define_op("data", "source", _typed_by_maker)
PLACEHOLDER = define_op("placeholder", "source", _typed_by_maker)
RESULT = define_op("result", "source", lambda node, index: node.results[index])
TRANSFER = define_op("transfer", "source", _typed_by_maker, vjp=lambda grad, out, x: (transfer(grad, x.device),))


def constant_value(node: Node) -> Any:
    return np.frombuffer(node.attrs["bits"], node.dtype)[0]


def iota(length: int, device: Device, dtype: DType = int64) -> Node:
    return Node(IOTA, (), {}, (length,), dtype, device)


def positions(shape: Shape, axis: int, device: Device, dtype: DType = int64) -> Node:
    """Each element's index along `axis`, in a shape that broadcasts to `shape`."""
    axis %= len(shape)
    return iota(shape[axis], device, dtype).reshape((shape[axis],) + (1,) * (len(shape) - 1 - axis))


def data(buffer: Any, array_type: ArrayType, device: Device) -> Node:
    node = Node(DATA, (), {}, array_type.shape, array_type.dtype, device)
    node.buffer = buffer
    return node


def placeholder(array_type: ArrayType, device: Device) -> Node:
    return Node(PLACEHOLDER, (), {}, array_type.shape, array_type.dtype, device)


def transfer(x: Node, device: Device) -> Node:
    return x if x.device is device else Node(TRANSFER, (x,), {}, x.shape, x.dtype, device)
