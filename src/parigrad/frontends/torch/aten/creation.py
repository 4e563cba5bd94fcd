"""Rules for the ops that make arrays, random ones among them."""

from typing import Any

from parigrad.arrays import Array
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import cast, filled, result_type, rule
from parigrad.nn import functional as F


def or_default(dtype: Any, default: Any = pg.float32) -> Any:
    return default if dtype is None else dtype


rule("full")(filled)
rule("full_like")(lambda x, value, dtype=None: filled(x.shape, value, or_default(dtype, x.dtype)))
rule("scalar_tensor")(lambda value, dtype=None: filled((), value, or_default(dtype)))
rule("empty.memory_format _efficientzerotensor")(lambda size, dtype=None: filled(size, 0, or_default(dtype)))
rule("empty_strided empty_permuted")(lambda size, order, dtype=None: filled(size, 0, or_default(dtype)))
rule("new_empty_strided")(lambda x, size, strides, dtype=None: filled(size, 0, or_default(dtype, x.dtype)))
rule("fill.Scalar")(lambda x, value: filled(x.shape, value, x.dtype))
rule("_to_copy prims::convert_element_type")(lambda x, dtype=None: cast(x, dtype))
rule("copy fill.Tensor")(lambda x, source, non_blocking=False: pg.broadcast_to(cast(source, x.dtype), x.shape))


@rule("arange.start arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None) -> Array:
    inferred = result_type(start, end, step)
    if inferred is pg.int64:
        return cast(pg.arange(start, end, step, pg.int64), dtype)
    if dtype is pg.int64:
        return pg.arange(int(start), int(end), int(step), dtype)
    return pg.arange(start, end, step, or_default(dtype))


@rule("one_hot")
def one_hot(labels: Array, num_classes: int) -> Array:
    """PyTorch's own form asserts on the labels' values, which would split a plan and fail under `vmap`."""
    return F.one_hot(labels, num_classes)


rule("arange.default")(lambda end, dtype=None: arange(0, end, dtype=dtype))
rule("prims::iota")(lambda count, *, start, step, dtype, **_: cast(pg.arange(count) * step + start, dtype))
