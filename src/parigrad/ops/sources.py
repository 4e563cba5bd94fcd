"""Ops that bring values into a graph, or pass them on unchanged."""

from typing import Any

import numpy as np

from parigrad.core.devices import Device
from parigrad.core.dtypes import DType, bool_, int32, int64, is_complex, is_integer, limits, uint32
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, define_op
from parigrad.graph.schema import COUNT, Attr, check_dtype, integer


def _typed_by_maker() -> ArrayType:
    raise AssertionError("a source has no inputs to take its type from")


def _check_constant(claimed: ArrayType, bits: bytes) -> None:
    if claimed.shape or len(bits) != claimed.dtype.itemsize or (claimed.dtype is bool_ and bits[0] > 1):
        raise ArgumentError(f"constant: {bits.hex():.40} is not a {claimed} in hexadecimal, or that is no scalar.")


def _check_size(claimed: ArrayType, value: int) -> None:
    least, most = limits(claimed.dtype) if is_integer(claimed.dtype) else (value, value)
    if claimed.shape or is_complex(claimed.dtype) or not least <= value <= most:
        raise ArgumentError(f"size: it is a real scalar that holds its value, so it cannot be {claimed}.")


def _check_iota(claimed: ArrayType) -> None:
    check_dtype("iota", claimed.dtype, (int64, int32, uint32))
    if len(claimed.shape) != 1 or claimed.shape[0] > limits(claimed.dtype)[1]:
        raise ShapeError(f"iota: it counts along one axis, as far as its dtype can, so it cannot be {claimed}.")


def _check_result(node: Node, index: int) -> None:
    if index >= len(node.results):
        raise ArgumentError(f"result: its operand has no result {index}.")


_BYTES = Attr(
    "bytes, which a file has in hexadecimal", lambda x: type(x) is bytes, encode=bytes.hex, decode=bytes.fromhex
)
_NOTE = Attr("anything", lambda x: True, None, is_mark=True, is_stored=False)

CONSTANT = define_op(
    "constant",
    "source",
    _typed_by_maker,
    operands="",
    attrs={"bits": _BYTES},
    check=_check_constant,
    value_range=lambda node: (int(constant_value(node)),) * 2,
)
# A size as a number. `constant` makes it, and with its value known it becomes one.
SIZE = define_op(
    "size",
    "source",
    _typed_by_maker,
    operands="",
    attrs={"value": integer()},
    check=_check_size,
    value_range=lambda node: (node.attrs["value"],) * 2,
)
IOTA = define_op(
    "iota", "source", _typed_by_maker, operands="", check=_check_iota, value_range=lambda node: (0, node.size - 1)
)
# An input that stands for a Python number has its present `bits`. If it can change with no new trace, `symbol` gives
# it as a symbol, on which decisions leave guards.
_NUMBER_ATTRS = {"bits": _NOTE, "symbol": _NOTE}
# `from_stream` marks a key of the global random stream, and `on_copy` is called when borrowed memory is copied.
# `slices` has weak references to the latest slices of an array that was written in place.
_DATA_ATTRS = {"from_stream": _NOTE, "on_copy": _NOTE, "slices": _NOTE} | _NUMBER_ATTRS
DATA = define_op("data", "source", _typed_by_maker, operands="", attrs=_DATA_ATTRS, is_stored=False)
# `unreadable` is the message for whoever asks for its value.
PLACEHOLDER = define_op(
    "placeholder", "source", _typed_by_maker, operands="", attrs={"unreadable": _NOTE} | _NUMBER_ATTRS, is_stored=False
)
RESULT = define_op(
    "result",
    "source",
    lambda node, index: node.results[index],
    operands="node",
    attrs={"index": COUNT},
    check=_check_result,
    value_range=lambda node, whole: whole,
)
TRANSFER = define_op(
    "transfer",
    "source",
    lambda x: x.type,
    operands="x",
    is_stored=False,
    vjp=lambda grad, out, x: (transfer(grad, x.device),),
)


def constant_value(node: Node) -> Any:
    return np.frombuffer(node.attrs["bits"], node.dtype)[0]


def number_bits(node: Node) -> bytes | None:
    """Those of a Python number, whether it is a constant or an input."""
    return None if node.shape or node.op.kind != "source" else node.attrs.get("bits")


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
