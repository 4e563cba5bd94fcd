"""Random numbers that are the same on every device: Threefry-2x32, from a key or from the global stream."""

import contextlib
import functools
import math
import operator
import os
import threading
from typing import Any

import ml_dtypes
import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_float, as_node, chosen_device, converted
from parigrad.arrays.reductions import argmax
from parigrad.arrays.scopes import active, host_effect, host_input, stream_key
from parigrad.core.devices import CPU
from parigrad.core.dtypes import (
    FLOATS,
    INTEGERS,
    DType,
    as_dtype,
    float32,
    int64,
    limits,
    uint8,
    uint16,
    uint32,
    uint64,
    widened,
)
from parigrad.core.errors import ArgumentError, AxisError, DTypeError, TraceError
from parigrad.core.modes import modes
from parigrad.core.shapes import Shape, as_axis, as_integer, as_shape
from parigrad.core.thread_settings import using_setting
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype
from parigrad.library.sort.op import ARGSORT
from parigrad.ops.elementwise import ABS, LOG, WHERE
from parigrad.ops.indexing import TAKE
from parigrad.ops.random import ERFINV, RANDOM_WORDS, THREEFRY, threefry
from parigrad.ops.sources import iota, transfer
from parigrad.runtime.evaluate import upload

__all__ = [
    "bernoulli", "bits", "categorical", "fold_in", "get_state", "key", "normal", "permutation", "randint", "seed",
    "set_state", "split", "uniform",
]  # fmt: skip

STATE_SHAPE = (3,)
_BELOW_ONE = 1 - 2.0**-24
_WIDTHS = {1: uint8, 2: uint16, 4: uint32}


def _key_words(n: int) -> tuple[int, int]:
    try:
        return divmod(operator.index(n) % 2**64, 2**32)
    except TypeError:
        raise ArgumentError(f"a seed must be an integer, not {n!r}.") from None


def _encrypted(words: tuple[int, int], x: int, y: int) -> tuple[int, int]:
    return threefry(words, x, y, lambda word: word & 0xFFFFFFFF)


class Stream:
    """Its key stays on the host, so that one stream serves every device and compiled function."""

    def __init__(self, words: tuple[int, int]) -> None:
        self.words, self.children = words, 0
        self.lock = threading.Lock()

    def next_key(self, branch: int = 0) -> np.ndarray:
        with self.lock:  # As `split` would: the first key is kept, and the second is given out.
            (a, c), (b, d) = (_encrypted(self.words, i, i + 2) for i in (0, 1))
            self.words = a, b
        if branch:
            c, d = _encrypted((c, d), branch, 0xFFFFFFFF)
        return np.array([c, d], uint32)

    def spawn(self) -> "Stream":
        """A new stream each time, which this one's state decides. This one's own numbers stay as they were."""
        with self.lock:
            self.children = (self.children + 1) % 2**32
            return Stream(_encrypted(self.words, self.children, 0xFFFFFFFE))

    def state(self) -> np.ndarray:
        with self.lock:
            return np.array([*self.words, self.children], uint32)

    def restore(self, first: int, second: int, children: int = 0) -> None:
        with self.lock:
            self.words, self.children = (first, second), children


class _Thread(threading.local):
    stream: Stream | None = None  # What it draws from in place of the global stream.
    for_child: Stream  # While it forks.


_stream, _thread = Stream(_key_words(int.from_bytes(os.urandom(8)))), _Thread()


def current_stream() -> Stream:
    return _thread.stream or _stream


def drawing_from(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    """For work on another thread, whose draws would otherwise race with the caller's."""
    return using_setting(_thread, "stream", stream)


def _next_key(branch: int = 0) -> np.ndarray:
    return current_stream().next_key(branch)


def _before_fork() -> None:
    _thread.for_child = current_stream().spawn()


def _in_forked_child() -> None:
    vars(_stream).update(vars(_thread.for_child))  # With a new lock, since another thread may have held the old one.
    _thread.stream = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)


def seed(n: int) -> None:
    """Restarts the global stream from `n`. Without a seed, the stream starts from the system's entropy."""
    words = _key_words(n)
    host_effect(lambda: current_stream().restore(*words))


def get_state() -> Array:
    """The state of the global stream, as an array that `set_state` takes and `pg.save` can store."""
    device = CPU if active.tracer is None else chosen_device(None)
    return Array(host_input(lambda: current_stream().state(), ArrayType(STATE_SHAPE, uint32), device))


def set_state(state: Any) -> None:
    """Restores the global stream to a state that `get_state` returned."""
    if isinstance(state, Array) and active.tracer is not None:
        raise TraceError("a compiled function cannot set the random stream from an array. Set it before the call.")
    values = np.asarray(state)
    if values.shape != STATE_SHAPE or values.dtype.kind not in "iu" or (values.astype(uint32) != values).any():
        raise ArgumentError(
            f"set_state needs what pg.random.get_state() gave, not {state!r:.80}. For a number, use pg.random.seed."
        )
    words = values.tolist()
    host_effect(lambda: current_stream().restore(*words))


def key(n: int, *, device: str | None = None) -> Array:
    return Array(upload(np.array(_key_words(n), uint32), chosen_device(device)))


def is_stream_key(node: Node) -> bool:
    """Whether the global stream gave out this key, outside any compiled function."""
    return "from_stream" in node.attrs


def _key_node(key: Array) -> Node:
    if (node := as_node(key)).type != ((2,), uint32):
        raise ArgumentError(f"a key is uint32[2], not {node.type}. Make one with pg.random.key(seed).")
    return node


def key_to_draw_with(key: Array | None, device: str | None) -> Node:
    """The given key, or else the next of the global stream."""
    if key is not None:
        return _key_node(key) if device is None else transfer(_key_node(key), chosen_device(device))
    produce = functools.partial(_next_key, modes.random_branch) if modes.random_branch else _next_key
    node = host_input(produce, ArrayType((2,), uint32), chosen_device(device))
    if node.buffer is not None:
        node.attrs["from_stream"] = True
    return stream_key(node)


def _words(shape: Shape, key: Array | None, device: str | None) -> Node:
    node = key_to_draw_with(key, device)
    if math.prod(shape) >= 2**32:
        raise ArgumentError(
            f"one key gives fewer than 2**32 words, too few for {shape}. Draw in parts, from split keys."
        )
    return RANDOM_WORDS(node, count=math.prod(shape)).reshape(shape)


def split(key: Array, num: int = 2) -> Array:
    """New keys, one in each row."""
    return Array(_words(as_shape((num, 2)), key, None))


def folded(key: Node, n: Node) -> Node:
    """The key's encryption of each int64."""
    wide = n.astype(uint64).reshape((*n.shape, 1))
    operands = key.slice(0, 0, 1), key.slice(0, 1, 1), (wide >> 32).astype(uint32), wide.astype(uint32)
    return WHERE(iota(2, key.device, uint32) < 1, THREEFRY(*operands, word=0), THREEFRY(*operands, word=1))


def fold_in(key: Array, n: int | Array) -> Array:
    """A new key that `key` and the integer `n` decide. An array of integers gives keys along a new last axis."""
    node = _key_node(key)
    if (number := as_node(n, node.device)).dtype not in INTEGERS:
        raise DTypeError(f"fold_in: n is {number.dtype}. Give an integer, or an array of integers.")
    return Array(folded(node, number.astype(int64)))


def bits(shape: Any = (), width: int = 4, *, key: Array | None = None, device: str | None = None) -> Array:
    """Unsigned integers of `width` bytes."""
    if width not in _WIDTHS:
        raise ArgumentError(f"bits: the width must be 1, 2 or 4 bytes, not {width}.")
    shape, per_word = as_shape(shape), 4 // width
    count = math.prod(shape)
    words = _words(((count + per_word - 1) // per_word, 1), key, device)
    if width < 4:
        words = words >> (iota(per_word, words.device, uint32) * (8 * width))
    return Array(words.astype(_WIDTHS[width]).reshape((words.size,)).slice(0, 0, count).reshape(shape))


def _is_key(value: Any) -> bool:
    return isinstance(value, Array) and value._value.type == ((2,), uint32)


def _unit(shape: Any, key: Array | None, device: str | None) -> Node:
    """float32 values from 0 up to, and never at, 1."""
    if _is_key(shape):
        raise DTypeError("the shape comes first, and the key by name, as in pg.random.normal(shape, key=key).")
    return (_words(as_shape(shape), key, device).astype(float32) * 2.0**-32).minimum(_BELOW_ONE)


def _parameter(value: Any, like: Node) -> Node:
    return converted(value, like.dtype, like.device)


def _refuse_numpy_order(name: str, shape: Any, second: Any) -> None:
    """NumPy's `normal(0, 1)` would be an empty array here."""
    if type(shape) is int and type(second) in (int, float) and shape == 0 and second > 0:
        raise ArgumentError(
            f"{name}: the shape comes first, as in pg.random.{name}((3,), 0, {second}). For an empty array, pass (0,)."
        )


def _dtype(name: str, dtype: Any, allowed: tuple[DType, ...]) -> DType:
    check_dtype(name, as_dtype(dtype), allowed)
    return as_dtype(dtype)


def uniform(
    shape: Any = (),
    low: Any = 0,
    high: Any = 1,
    *,
    dtype: Any = float32,
    key: Array | None = None,
    device: str | None = None,
) -> Array:
    """Uniform floats from `low` up to, but not including, `high`."""
    _refuse_numpy_order("uniform", shape, low)
    dtype = _dtype("uniform", dtype, FLOATS)
    unit = _unit(shape, key, device).astype(widened(dtype))
    low, high = (_parameter(bound, unit).broadcast_to(unit.shape) for bound in (low, high))
    values = (unit * (high - low) + low).astype(dtype)
    # Rounding can reach `high`. Such values step back by about one place, or a low-precision dtype would gather them at
    # `low`.
    info = ml_dtypes.finfo(dtype)
    place = (ABS(high) * (0.75 * float(info.eps))).maximum(float(info.smallest_normal))
    below = WHERE(low < high, (high.astype(dtype).wide() - place).maximum(low), low).astype(dtype)
    return Array(WHERE(values.equals(high.astype(dtype)), below, values))


def normal(
    shape: Any = (),
    mean: Any = 0,
    std: Any = 1,
    *,
    dtype: Any = float32,
    key: Array | None = None,
    device: str | None = None,
) -> Array:
    _refuse_numpy_order("normal", shape, mean)
    dtype = _dtype("normal", dtype, FLOATS)
    standard = ERFINV(_unit(shape, key, device) * 2 - _BELOW_ONE) * math.sqrt(2)
    values = standard.astype(widened(dtype))
    mean, std = (_parameter(value, values).broadcast_to(values.shape) for value in (mean, std))
    return Array((values * std + mean).astype(dtype))


def randint(
    shape: Any, low: int, high: int, *, dtype: Any = int64, key: Array | None = None, device: str | None = None
) -> Array:
    """Uniform integers from `low` up to, but not including, `high`."""
    _refuse_numpy_order("randint", shape, low)
    dtype, shape = _dtype("randint", dtype, (int64, *INTEGERS)), as_shape(shape)
    low, high = as_integer(low, "randint's low"), as_integer(high, "randint's high")
    least, most = limits(dtype)
    if not least <= low < high <= most + 1:
        raise ArgumentError(f"randint: cannot draw {dtype} from {low} up to {high}. Use low < high, within the dtype.")
    words = _words((2, *shape), key, device).astype(uint64)
    wide = ((words.slice(0, 0, 1) << 32) | words.slice(0, 1, 1)).reshape(shape)
    if high - low < 2**64:
        wide = (Array(wide) % (high - low))._value
    return Array((wide + low % 2**64).astype(dtype))


def bernoulli(shape: Any = (), p: Any = 0.5, *, key: Array | None = None, device: str | None = None) -> Array:
    """True with probability `p`."""
    if p.__class__ in (int, float) and not 0 <= p <= 1:
        raise ArgumentError(f"bernoulli: p must be from 0 to 1, not {p}.")
    unit = _unit(shape, key, p.device if isinstance(p, Array) else device)
    return Array(unit < _parameter(p, unit).broadcast_to(unit.shape))


def permutation(n: int | Array, axis: int = 0, *, key: Array | None = None, device: str | None = None) -> Array:
    """The numbers below `n`, shuffled; or an array, shuffled along `axis`."""
    if _is_key(n) and as_integer(axis, "an axis") > 0:
        raise AxisError("permutation takes its key by name: pg.random.permutation(n, key=key).")
    if isinstance(n, Array) and n.ndim:
        axis = as_axis(axis, n.ndim)
        return Array(TAKE(n._value, permutation(n.shape[axis], key=key, device=n.device)._value, axis=axis))
    n = as_integer(n, "permutation's count")
    words = _words(as_shape((2, n)), key, device).astype(uint64)  # 64 bits each, so that ties are too rare to bias it.
    return Array(ARGSORT(((words.slice(0, 0, 1) << 32) | words.slice(0, 1, 1)).reshape((n,)), axis=0))


def categorical(logits: Array, axis: int = -1, *, key: Array | None = None) -> Array:
    """An index along `axis`, drawn with the probabilities `softmax(logits)`."""
    scores = as_float(logits).wide()
    gumbel = -LOG(-LOG(_unit(scores.shape, key, scores.device).maximum(2.0**-33)))
    return argmax(Array(scores + gumbel.astype(scores.dtype)), axis)


def __dir__() -> list[str]:
    return __all__
