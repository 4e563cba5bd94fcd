"""A selective scan becomes calls on whole blocks of channels and states, and sums of the blocks' shares."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from parigrad.autodiff.reverse import pull_through
from parigrad.core.dtypes import DType, float32, widened
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape, ceil_div, round_up
from parigrad.core.sizes import oblivious
from parigrad.graph.closed import Mapped
from parigrad.graph.op import Node, define_lowered_op
from parigrad.graph.schema import BOOL, POSITIVE, check_type
from parigrad.ir.cpu.fused import LANES
from parigrad.ir.gpu.hardware import power_of_two_above
from parigrad.library.impl import needs_order
from parigrad.library.loop.op import loop_or_step
from parigrad.library.lowering import Lowering, lowering_rule
from parigrad.library.selective_scan import gpu as on_gpu
from parigrad.library.selective_scan.op import SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD
from parigrad.library.target import Target
from parigrad.ops.views import concat, pad

_CPU_CHANNELS, _CPU_CHUNK = 4 * LANES, 32  # With 16 states, a chunk's history then stays in the level-2 cache.
_DECOMPOSITION_STEPS = 64  # The derivative's decomposition stores the state of each.
_BACKWARD_ARGUMENTS = 13


class _ScanTiling(NamedTuple):
    """What one program takes, and the steps between the states that are stored for the derivative."""

    channels: int
    states: int
    chunk: int


def _shares_type(x: Node, a: Node, states: int) -> tuple[Shape, DType]:
    """Of a sum over states, with each block's share of it stacked along the batch."""
    count = a.shape[2] // states
    return (count * x.shape[0], *x.shape[1:]), x.dtype if count == 1 else widened(x.dtype)


def _marks_type(x: Node, a: Node, channels: int, states: int, chunk: int) -> tuple[Shape, DType]:
    if a.shape[1] % channels or a.shape[2] % states:
        raise ShapeError(f"selective_steps: {a.shape} is not whole blocks of {channels} channels and {states} states.")
    chunks = oblivious(ceil_div(x.shape[1], chunk))
    return (a.size // (channels * states), chunks, channels * states), widened(x.dtype)


def _steps_type(x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node, marks: bool, **blocks: int) -> Any:
    _, last = SELECTIVE_SCAN.type_rule(x, delta, a, b, c, state)
    marked = _marks_type(x, a, **blocks)
    return [marked if marks else _shares_type(x, a, blocks["states"]), last]


def _steps_back_type(
    x: Node, delta: Node, a: Node, b: Node, c: Node, marks: Node, of_y: Node, of_last: Node, **blocks: int
) -> Any:
    SELECTIVE_SCAN_BACKWARD.type_rule(x, delta, a, b, c, of_last, of_y, of_last)
    check_type("selective_steps_back", "marks", marks, *_marks_type(x, a, **blocks))
    wide, states = widened(x.dtype), blocks["states"]
    mixing = (x.shape[2] // blocks["channels"], *x.shape[:2], 2, a.shape[2])
    return [
        _shares_type(x, a, states),
        _shares_type(delta, a, states),
        (a.shape, wide),
        (mixing, wide),
        (a.shape, wide),
    ]


_BLOCKS = dict.fromkeys(_ScanTiling._fields, POSITIVE)
# From the scan's operands to y, or with `marks` each program's states at the start of each chunk, and the last state.
STEPS = define_lowered_op(
    "selective_steps", "opaque", _steps_type, operands="x delta a b c state", attrs=_BLOCKS | {"marks": BOOL}
)
# Gives the cotangents of x, delta, a, b with c, and the first state.
STEPS_BACK = define_lowered_op(
    "selective_steps_back", "opaque", _steps_back_type, operands="x delta a b c marks of_y of_last", attrs=_BLOCKS
)


def _blocks(target: Target, a: Node) -> _ScanTiling:
    _, channels, states = a.shape
    if target.gpu is None:
        return _ScanTiling(min(_CPU_CHANNELS, round_up(channels, LANES)), states, _CPU_CHUNK)
    return _ScanTiling(
        on_gpu.CHANNELS, min(on_gpu.MAX_STATES, power_of_two_above(max(states, on_gpu.HELD))), on_gpu.CHUNK
    )


def _in_whole_blocks(blocks: _ScanTiling, x: Node, delta: Node, a: Node, b: Node, c: Node, *rest: Node) -> list[Node]:
    """The operands of the scan or of its derivative, with zeros to fill the last blocks."""
    channels, states = -a.shape[1] % blocks.channels, -a.shape[2] % blocks.states
    steps, mixing, table = (0, channels), (0, states), (channels, states)
    fills = zip((x, delta, a, b, c, *rest), (steps, steps, table, mixing, mixing, table, steps, table), strict=False)
    return [pad(pad(node, 1, 0, rows), 2, 0, columns) for node, (rows, columns) in fills]


def _as(node: Node, shares: Node) -> Node:
    """The sum of shares that are stacked along the batch, without its padding, in the node's dtype."""
    batch, rows, columns = node.shape
    if (count := shares.shape[0] // batch) > 1:
        shares = shares.reshape((count, batch, *shares.shape[1:])).sum(0)
    return shares.slice(1, 0, rows).slice(2, 0, columns).astype(node.dtype)


def _forward(blocks: _ScanTiling, *inputs: Node) -> tuple[Node, ...]:
    y, last = STEPS.all(*_in_whole_blocks(blocks, *inputs), marks=False, **blocks._asdict())
    return _as(inputs[0], y), _as(inputs[5].wide(), last)


def _backward(blocks: _ScanTiling, *inputs: Node) -> tuple[Node, ...]:
    whole = _in_whole_blocks(blocks, *inputs)
    marks, _ = STEPS.all(*whole[:6], marks=True, **blocks._asdict())
    of_x, of_delta, of_a, shares, of_start = STEPS_BACK.all(*whole[:5], marks, *whole[6:], **blocks._asdict())
    mixing = shares.sum(0)
    of_b, of_c = (mixing.slice(2, side, 1).reshape(whole[3].shape) for side in (0, 1))
    return tuple(map(_as, inputs, (of_x, of_delta, of_a, of_b, of_c, of_start)))


def _in_pieces(most: int, x: Node, delta: Node, a: Node, b: Node, c: Node, state: Node) -> tuple[Node, Node]:
    """The scan as a loop of scans of `most` steps, and one of the steps that are left."""
    (batch, length, channels), sequences = x.shape, (x, delta, b, c)
    count, left = divmod(length, most)

    def piece(carries: Sequence[Node], slices: Sequence[Node]) -> Any:
        y, last = SELECTIVE_SCAN.all(*slices[:2], a, *slices[2:], *carries)
        return [last], [y]

    pieces = [node.slice(1, 0, count * most).reshape((batch, count, most, node.shape[2])) for node in sequences]
    last, ys = loop_or_step(piece, [state.wide()], [node.permute(1, 0, 2, 3) for node in pieces], reverse=False)
    y = ys.permute(1, 0, 2, 3).reshape((batch, count * most, channels))
    if left:
        (last,), rest = piece([last], [node.slice(1, count * most, left) for node in sequences])
        y = concat([y, *rest], 1)
    return y, last


def _backward_in_pieces(most: int, *inputs: Node) -> tuple[Node, ...]:
    pulled = pull_through(functools.partial(_in_pieces, most), inputs[:6], inputs[6:], [True] * 6)
    return tuple(cotangent or x.filled(0) for cotangent, x in zip(pulled, inputs, strict=False))


@lowering_rule(SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD)
def _selective_scan(lowering: Lowering, node: Node, *inputs: Node) -> Mapped | None:
    (x, _, a, *_), target, is_forward = inputs, lowering.target, node.op is SELECTIVE_SCAN
    length = x.shape[1]
    has_kernel = target.gpu is None or (widened(x.dtype) is float32 and target.max_arguments >= _BACKWARD_ARGUMENTS)
    has_kernel &= not needs_order(node)  # The templates sum over states in different orders.
    if has_kernel and length > 1 and x.size and a.size:  # One step is a single fused kernel.
        # A driver may limit a thread's trips through loops, and a step takes fewer than two.
        most, define = target.max_serial_steps or length, _forward if is_forward else _backward
        if length <= most:
            return lowering.inline(inputs, functools.partial(define, _blocks(target, a)))
    elif is_forward or length <= (most := _DECOMPOSITION_STEPS):
        return None
    return lowering.inline(inputs, functools.partial(_in_pieces if is_forward else _backward_in_pieces, most))
