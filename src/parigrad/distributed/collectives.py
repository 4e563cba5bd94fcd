"""The collectives on arrays: the public ones, and those on many arrays at once."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node
from parigrad.arrays.scopes import active
from parigrad.core.dtypes import is_complex, is_inexact, uint8
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from parigrad.core.shapes import Shape
from parigrad.distributed import world
from parigrad.distributed.collective_call import Kind, keep_in_trace, run_collective
from parigrad.graph.op import Node, constant
from parigrad.ops.complex import FROM_PAIRS, PAIRS

BUCKET_BYTES = 25 << 20
_MIN_BUCKET_BYTES = 1 << 20
_MIN_BUCKETS = 4  # The collective of the last has nothing to hide behind.
_OPS = "sum", "mean", "max", "min"


def all_reduce(x: Any, op: str = "sum") -> Array:
    """The "sum", "mean", "max" or "min" over all ranks of each element. The dtype stays."""
    return _reduced("all_reduce", as_node(x), op)


def reduce_scatter(x: Any, op: str = "sum") -> Array:
    """As `all_reduce`, but the result is split equally along the first axis, and each rank gets its own part."""
    node, ranks = as_node(x), world.world_size()
    if not node.shape or node.shape[0] % ranks:
        raise ShapeError(f"reduce_scatter: the first axis of {node.shape} must divide among {ranks} ranks. Pad it.")
    return _reduced("reduce_scatter", node, op)


def all_gather(x: Any) -> Array:
    """All ranks' arrays, joined along the first axis in the order of the ranks. Scalars give a vector."""
    return Array(_unbucketed("all_gather", as_node(x)))


def broadcast(x: Any, root: int = 0) -> Array:
    """The array of rank `root`. The others pass any of the same shape and dtype."""
    if not hasattr(root, "__index__") or not 0 <= operator.index(root) < world.world_size():
        raise ArgumentError(f"broadcast: root must be a rank, from 0 to {world.world_size() - 1}, not {root!r}.")
    return Array(_unbucketed("broadcast", as_node(x), root=operator.index(root)))


def _reduced(kind: Kind, x: Node, op: str) -> Array:
    if op not in _OPS:
        raise ArgumentError(f"{kind}: op must be one of {', '.join(map(repr, _OPS))}, not {op!r}.")
    if op == "mean" and not is_inexact(x.dtype):
        raise DTypeError(f"{kind}: the mean of {x.dtype} is not {x.dtype}. Cast it to a float first.")
    if op in ("max", "min") and is_complex(x.dtype):
        raise DTypeError(f"{kind}: complex numbers have no {op}. Apply it to pg.abs(x).")
    total = _unbucketed(kind, x.wide(), op="sum" if op == "mean" else op)
    return Array((total / world.world_size() if op == "mean" else total).astype(x.dtype))


def _result_shape(kind: Kind, shape: Shape) -> Shape:
    if kind == "all_gather":
        return (world.world_size() * (shape[0] if shape else 1), *shape[1:])
    return (shape[0] // world.world_size(), *shape[1:]) if kind == "reduce_scatter" else shape


def _unbucketed(kind: Kind, x: Node, **settings: Any) -> Node:
    if active.mappings:
        raise TraceError(f"{kind} cannot run under vmap, scan, cond or while_loop. Call it on their result.")
    if not world.runs_collectives():
        return x.reshape(_result_shape(kind, x.shape))
    # Of an empty array too, the ranks must find out whether they agree.
    sent = _real(x) if x.size else constant(0, uint8, x.device).broadcast_to((world.world_size(),))
    (flat,) = run_collective(kind, f"of {x.type}", [sent], **settings)
    keep_in_trace(flat)
    return _restored(kind, flat, x) if x.size else x.filled(0, _result_shape(kind, x.shape))


def _real(x: Node) -> Node:
    return PAIRS(x) if is_complex(x.dtype) else x


def _restored(kind: Kind, flat: Node, x: Node) -> Node:
    shape = _result_shape(kind, x.shape)
    return FROM_PAIRS(flat.reshape((*shape, 2))) if is_complex(x.dtype) else flat.reshape(shape)


def _buckets(arrays: Mapping[str, Node]) -> Iterator[dict[str, Node]]:
    """Runs of arrays on one device. An array larger than a bucket has one to itself."""
    total = sum(x.type.nbytes for x in arrays.values())
    most = min(BUCKET_BYTES, max(_MIN_BUCKET_BYTES, total // _MIN_BUCKETS))
    bucket: dict[str, Node] = {}
    nbytes, device = 0, None
    for name, x in arrays.items():
        if bucket and (nbytes + x.type.nbytes > most or x.device is not device):
            yield bucket
            bucket, nbytes = {}, 0
        bucket[name], nbytes, device = x, nbytes + x.type.nbytes, x.device
    if bucket:
        yield bucket


def in_buckets(kind: Kind, purpose: str, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Sums, gathers, or broadcasts from rank 0, many arrays in few collectives. Empty arrays are left out."""
    for bucket in _buckets({name: x._value for name, x in arrays.items() if x.size}):
        subject = f"of {purpose}: " + ", ".join(f"{name} {x.type}" for name, x in bucket.items())
        sent = [_real(x) for x in bucket.values()]
        for (name, x), flat in zip(bucket.items(), run_collective(kind, subject, sent), strict=True):
            yield name, Array(_restored(kind, flat, x))
