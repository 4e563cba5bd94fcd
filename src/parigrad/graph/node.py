"""The graph node, and the tapes on which open transforms hear of new nodes."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from parigrad.core.devices import Device
from parigrad.core.dtypes import DType
from parigrad.core.errors import DeviceError
from parigrad.core.modes import Source, modes, user_source
from parigrad.core.shapes import Shape
from parigrad.core.thread_settings import value_after_close


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Tape:
    """Every node that depends on a transform's arguments, with its inputs, in the order of making.

    Evaluation makes a node let go of its inputs; the tape keeps them for as long as the transform needs them.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Any, tuple[Any, ...]]] = []
        self.is_open = True
        # The nodes without a derivative among so many entries. Only `autodiff.tapes.varies_along` fills them in.
        self.fixed: set[Any] = set()
        self.examined = 0

    def close(self) -> list[tuple[Any, tuple[Any, ...]]]:
        """Hands the entries over. Nodes point at their tapes, so entries left here would form cycles."""
        entries, self.entries, self.is_open = self.entries, [], False
        self.fixed = set()
        return entries


def check_exact_device(device: Device) -> None:
    if device.kind == "webgpu":
        raise DeviceError(
            f"exact mode is not possible on {device}: WebGPU lets a driver round a fused multiply-add twice, and treat "
            "subnormal numbers as zero. Use cpu or cuda."
        )


class _ChecksIndices(Protocol):
    @property
    def checks_indices(self) -> bool: ...


OpT = TypeVar("OpT", bound=_ChecksIndices)
BORROWED_DEPTH = 1 << 29
serial_of = operator.attrgetter("serial")
next_serial = itertools.count().__next__  # Nodes are numbered in the order of making.


class GraphNode(Generic[OpT]):
    """One application of an op. Its meaning never changes; once evaluated it holds a buffer in place of inputs.

    An op with several results makes one node with `results` set, from which `result` nodes pick.

    `depth` and `weight` estimate the lazy work behind it: the longest chain, and a count of ops and of each 64 KiB of
    evaluated inputs. A node hands its weight to its first user, so that nothing shared counts twice.

    `exact` says that it was recorded in exact mode. Whatever is made `on_behalf_of` it inherits that.

    `is_unchecked` says that it may depend on an index out of range.

    A node on borrowed memory has `BORROWED_DEPTH`. So work on it, which must not wait, fails the same cheap test as
    work that has grown too deep.
    """

    __slots__ = (
        "op", "inputs", "attrs", "shape", "dtype", "device", "results", "source", "exact", "serial", "buffer",
        "tapes", "depth", "weight", "is_unchecked", "pickers", "__weakref__",
    )  # fmt: skip
    pickers: list[weakref.ref[Any]]  # Only `Op.all` sets it: the `result` nodes that it gave.

    def __init__(
        self,
        op: OpT,
        inputs: tuple[Any, ...],
        attrs: dict[str, Any],
        shape: Shape,
        dtype: DType,
        device: Device,
        source: Source | None = None,
        exact: bool | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.results: tuple[ArrayType, ...] = ()
        self.source = source or user_source(2)
        self.exact = exact = modes.exact if exact is None else exact
        if exact and inputs:
            check_exact_device(device)
        self.serial: float = next_serial()  # A rewrite numbers its nodes between those that were there.
        self.buffer: Any = None
        self.tapes: tuple[Tape, ...] = ()
        self.is_unchecked = op.checks_indices
        depth, weight = 0, 1
        for node in inputs:
            if node.is_unchecked:
                self.is_unchecked = True
            if node.buffer is None:
                weight += node.weight
                if node.depth > depth:
                    depth = node.depth
            else:
                if node.weight:
                    weight += math.prod(node.shape) * node.dtype.itemsize >> 16
                if node.depth >= BORROWED_DEPTH:
                    depth = BORROWED_DEPTH
            node.weight = 0
            if node.tapes:
                for tape in node.tapes:
                    if tape.is_open and tape not in self.tapes:
                        self.tapes += (tape,)
                        tape.entries.append((self, inputs))
        self.depth: int = depth + 1
        self.weight: int = weight

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> ArrayType:
        return tuple.__new__(ArrayType, (self.shape, self.dtype))  # Without the Python in its constructor.


NodeT = TypeVar("NodeT", bound=GraphNode[Any])


@contextmanager
def on_behalf_of(node: GraphNode[Any]) -> Iterator[None]:
    """Nodes that are made in the block take this one's source line and mode."""
    source, exact = modes.source, modes.exact
    try:
        modes.source, modes.exact = node.source, node.exact
        yield
    except GeneratorExit:
        source = value_after_close(modes, "source", node.source, source)
        exact = value_after_close(modes, "exact", node.exact, exact)
        raise
    finally:
        modes.source, modes.exact = source, exact


def ancestors(roots: Iterable[NodeT]) -> list[NodeT]:
    """The roots and all that they depend on, in the order of making, which puts inputs first."""
    seen = set(roots)
    found = list(seen)
    for user in found:
        for node in user.inputs:
            if node not in seen:
                seen.add(node)
                found.append(node)
    found.sort(key=serial_of)
    return found
