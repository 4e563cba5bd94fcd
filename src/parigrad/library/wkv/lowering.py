"""RWKV-7's recurrence is one sweep through time. Its derivative is a sweep each way, and then sums down the columns."""

from collections.abc import Sequence
from functools import partial

from parigrad.core.dtypes import float32, widened
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, constant, define_lowered_op
from parigrad.graph.schema import BOOL, MARK, POSITIVE, check_type
from parigrad.library.impl import needs_order
from parigrad.library.lowered import zeros
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.target import Target
from parigrad.library.wkv.cpu import WIDTH_MULTIPLE
from parigrad.library.wkv.gpu import WIDEST_HEAD, longest_chunk, padded_width
from parigrad.library.wkv.op import WKV7, WKV7_BACKWARD, check_sequences
from parigrad.ops.views import concat, pad

_CHUNK = 16  # Steps from one kept state to the next. A GPU thread holds about a dozen registers for each.
_LONGEST_ON_GPU = 1 << 14  # Steps in one launch: a software driver ends long loops silently.


def _kept_types(w: Node, chunk: int) -> list[ArrayType]:
    """Of the state that each chunk begins with, and of `recalled`."""
    batch, length, heads, width = w.shape
    chunks = oblivious(ceil_div(length, chunk))
    return [ArrayType((batch, heads, chunks, width, width), float32), ArrayType(w.shape, float32)]


def _sweep_type(
    w: Node,
    v: Node,
    state: Node,
    b: Node,
    k: Node,
    a: Node,
    r: Node | None = None,
    *,
    chunk: int,
    keeps: bool,
    **_: bool,
) -> list[ArrayType]:
    _, last = WKV7.type_rule(r or w, w, k, v, a, b, state)
    return [ArrayType(*last), *_kept_types(w, chunk) * keeps, *[w.type] * (r is not None)]


def _columns_type(*inputs: Node, chunk: int) -> list[ArrayType]:
    *factors, recalled, v, for_recalled, for_y, kept, for_kept = inputs
    check_sequences(*factors, v, for_y)
    for x, wanted in zip((kept, recalled, for_kept, for_recalled), _kept_types(v, chunk) * 2, strict=True):
        check_type("wkv_columns", "each result of a sweep", x, *wanted)
    return [x.type for x in factors]


# Gives the last state; with `keeps`, each chunk's state and `recalled`; and with `r`, y.
SWEEP = define_lowered_op(
    "wkv_sweep",
    "opaque",
    _sweep_type,
    operands="w v state b k a r?",
    attrs={"chunk": POSITIVE, "keeps": BOOL, "reverse": BOOL, "ordered": MARK},
)
# The gradients of its first five operands. library/wkv/common.py describes both ops.
COLUMNS = define_lowered_op(
    "wkv_columns",
    "opaque",
    _columns_type,
    operands="w b k a r recalled v for_recalled for_y kept for_kept",
    attrs={"chunk": POSITIVE},
)


@lowering_rule(SWEEP)
def _sweep(lowering: Lowering, node: Node, *inputs: Node) -> Mapped:
    if needs_order(node):
        node = SWEEP(*inputs, **node.attrs, ordered=True)
    return lowering.call(node, inputs)


def _pieces(sequences: Sequence[Node], longest: int) -> list[list[Node]]:
    length, start, pieces = sequences[0].shape[1], 0, []
    while length - start > longest:
        pieces.append([x.slice(1, start, longest) for x in sequences])
        start += longest
    return [*pieces, [x.slice(1, start, length - start) for x in sequences]]


def _chunk(length: int) -> int:
    """A power of two, which is shorter for a few steps."""
    chunk = _CHUNK
    while chunk // 2 >= length:
        chunk //= 2
    return chunk


def _joined(pieces: Sequence[Node]) -> Node:
    return concat(pieces, axis=1) if pieces[1:] else pieces[0]


def _forward(sequences: Sequence[Node], states: Sequence[Node], chunk: int, longest: int) -> tuple[list[Node], Node]:
    (state,), ys = states, []
    for r, w, k, v, a, b in _pieces(sequences, longest):
        state, y = SWEEP.all(w, v, state, b, k, a, r, chunk=chunk, keeps=False, reverse=False)
        ys.append(y)
    return [_joined(ys)], state


def _backward(sequences: Sequence[Node], states: Sequence[Node], chunk: int, longest: int) -> tuple[list[Node], Node]:
    """It sweeps forwards again, so the forward pass keeps nothing for it. On a GPU the two sweeps run side by side."""
    (state, for_state), pieces, history, grads = states, _pieces(sequences, longest), [], []
    sweep = partial(SWEEP.all, chunk=chunk, keeps=True)
    for _, w, k, v, a, b, _ in pieces:
        state, *made = sweep(w, v, state, b, k, a, reverse=False)
        history.append(made)
    for (r, w, k, v, a, b, for_y), (kept, recalled) in zip(pieces[::-1], history[::-1], strict=True):
        for_state, for_kept, for_recalled, for_v = sweep(w, for_y, for_state, a, r, b, k, reverse=True)
        by_row = recalled, v, for_recalled, for_y
        for_w, for_b, for_k, for_a, for_r = COLUMNS.all(w, b, k, a, r, *by_row, kept, for_kept, chunk=chunk)
        grads.append((for_r, for_w, for_k, for_v, for_a, for_b))
    return [_joined(parts) for parts in zip(*grads[::-1], strict=True)], for_state


def _has_bindings(node: Node, shape: tuple[int, ...], chunk: int, target: Target) -> bool:
    """Whether the kernel with the most arguments can bind them all."""
    batch, length, heads, width = shape
    vector_bytes, narrow_bytes = (batch * heads * width * dtype.itemsize for dtype in (float32, node.results[0].dtype))
    narrow, wide, state, kept = (
        ceil_div(nbytes, target.argument_bytes)
        for nbytes in (
            narrow_bytes * length,
            vector_bytes * length,
            vector_bytes * width,
            vector_bytes * width * ceil_div(length, chunk),
        )
    )
    return (7 * narrow + 2 * state if node.op is WKV7 else 12 * narrow + 2 * wide + 2 * kept) <= target.max_arguments


@lowering_rule(WKV7, WKV7_BACKWARD)
def _recurrence(lowering: Lowering, node: Node, *inputs: Node) -> Mapped | None:
    (batch, length, heads, width), gpu = inputs[0].shape, lowering.target.gpu
    if not inputs[0].size:
        return tuple(zeros(shape, constant(0, dtype, node.device)) for shape, dtype in node.results)
    as_on_gpu = gpu is not None or needs_order(node)
    padded = padded_width(width) if as_on_gpu else round_up(width, WIDTH_MULTIPLE)
    chunk, longest = _chunk(length), _LONGEST_ON_GPU if as_on_gpu else length
    fits = widened(inputs[0].dtype) is float32 and (not as_on_gpu or padded <= WIDEST_HEAD)
    if fits and gpu is not None:
        chunk = min(chunk, longest_chunk(padded, gpu))  # Every CUDA GPU has room for whole ones, as exact mode needs.
        fits = _has_bindings(node, (batch, length, heads, padded), chunk, lowering.target)
    if not fits:
        return None

    def filled(x: Node, axis: int = 3) -> Node:
        return pad(x, axis, 0, padded - width) if padded > width else x

    def define(*operands: Node) -> tuple[Node, ...]:
        sequences, states = [*operands[:6], *operands[7:8]], operands[6::2]
        walk = _forward if node.op is WKV7 else _backward
        made, state = walk([*map(filled, sequences)], [filled(filled(x), 2) for x in states], chunk, longest)
        state = state.slice(2, 0, width).astype(node.results[-1].dtype)
        return tuple(x.slice(3, 0, width) for x in (*made, state))

    return lowering.inline(inputs, define)
