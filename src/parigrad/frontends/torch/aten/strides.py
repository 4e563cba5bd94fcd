"""Rules for the ops that address memory. Our arrays have none to show, so it is rebuilt from PyTorch's strides."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import cast, refuse, rule


def _memory_order(fake: Any) -> list[int]:
    """The axes from the outermost on, if it can be proved that at all sizes they leave no gap and do not overlap."""
    order = [axis for axis, n in enumerate(fake.shape) if statically_known_true(n == 1)]
    step = 1
    while left := [axis for axis in range(fake.ndim) if axis not in order]:
        if not (fitting := [axis for axis in left if statically_known_true(fake.stride(axis) == step)]):
            raise refuse("as_strided of a tensor that has gaps or overlaps in memory")
        order.insert(0, fitting[0])
        step = step * fake.shape[fitting[0]]
    return order


def _addressed(x: Array, node: Any, size: list[int], strides: list[int], offset: int | None) -> tuple[Array, Array]:
    """The elements as they lie in PyTorch's memory, and the flat places among them that the strides name."""
    fake = node.args[0].meta["val"]
    if offset is not None and not isinstance(fake.storage_offset(), int):
        raise refuse("as_strided with an offset, of a tensor whose own offset varies")
    first = 0 if offset is None else offset - fake.storage_offset()
    last = first + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
    if 0 not in size and (first < 0 or last >= x.size):
        raise refuse("as_strided that reaches outside its tensor")
    terms = (places * stride for places, stride in zip(pg.indices(tuple(size), sparse=True), strides, strict=True))
    return pg.permute_dims(x, tuple(_memory_order(fake))), sum(terms, pg.full((), first, pg.int64))


@rule("as_strided.default as_strided_copy.default", takes_node=True)
def as_strided(x: Array, size: list[int], stride: list[int], storage_offset: int | None = None, *, node: Any) -> Array:
    return pg.take(*_addressed(x, node, size, stride, storage_offset))


@rule("as_strided_scatter.default", takes_node=True)
def as_strided_scatter(
    x: Array, source: Array, size: list[int], stride: list[int], storage_offset: int | None = None, *, node: Any
) -> Array:
    memory, places = _addressed(x, node, size, stride, storage_offset)
    written = memory.reshape(x.size).at[places].set(cast(source, x.dtype)).reshape(memory.shape)
    return pg.moveaxis(written, tuple(range(x.ndim)), tuple(_memory_order(node.args[0].meta["val"])))
