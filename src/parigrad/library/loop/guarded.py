"""Records guarded loops, whose last carry says whether the next step runs. A branch is one of at most one step."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from parigrad.autodiff.batching import LoopSteps
from parigrad.core.dtypes import int32
from parigrad.core.errors import TraceError
from parigrad.core.modes import using_mode
from parigrad.core.thread_settings import using_setting
from parigrad.graph.node import ancestors, next_serial
from parigrad.graph.op import Node
from parigrad.library.loop.op import looped
from parigrad.ops.sources import placeholder

T = TypeVar("T")


class _GuardedRecording(threading.local):
    is_guarded = False  # Whether what this thread now records may never run.


recording = _GuardedRecording()


def _stand_ins(nodes: Sequence[Node]) -> list[Node]:
    return [placeholder(node.type, node.device) for node in nodes]


def _recorded(f: Callable[[Sequence[Node]], T], stand_ins: Sequence[Node]) -> T:
    steps = LoopSteps(1)
    with (
        steps,
        using_mode("holds_backlog", True),
        using_setting(recording, "is_guarded", True),
        steps.following(stand_ins, "cond or while_loop"),
    ):
        made = f(stand_ins)
        if steps.waiting is not None:
            raise TraceError(
                "debug_print cannot print inside cond or while_loop, whose steps are not counted beforehand. Return "
                "the value, and print it afterwards."
            )
    return made


def guarded_loop(step: Callable[[Sequence[Node]], Sequence[Node]], carries: Sequence[Node], length: int) -> list[Node]:
    """Runs `carries = step(carries)` while the last of them, an int32, is not 0, and at most `length` times."""
    starts, since = _stand_ins(carries), next_serial()
    ends = _recorded(step, starts)
    moving = [n for n, end in enumerate(ends) if end is not starts[n] or n == len(ends) - 1]
    order = moving + [n for n in range(len(ends)) if n not in moving]  # The others are constants.
    inputs, operands = [starts[n] for n in order], [carries[n] for n in order]
    results = looped(inputs, [ends[n] for n in moving], operands, len(moving), 0, length, False, since)
    last = dict(zip(moving, results, strict=True))
    return [last.get(n, x) for n, x in enumerate(carries)]


def zero_unless(is_needed: Node, record: Callable[[], Node]) -> Node:
    """The int32 that `record` gives, if it is needed. Otherwise 0, and it meets no bad index and no loop."""
    guard, since = is_needed.astype(int32), next_serial()
    value, zero = record(), guard.filled(0)
    if not any(node.serial >= since and node.op.checks_indices for node in ancestors([value])):
        return value * guard  # A branch would make the host wait.
    return looped(_stand_ins([zero, guard]), [value, zero], [zero, guard], 2, 0, 1, False, since)[0]


def branches(
    guard: Node, record: Callable[[Sequence[Node]], tuple[list[Node], list[Node]]], operands: Sequence[Node]
) -> list[Node]:
    """The second list that `record(operands)` gives if the guard is 0, and otherwise the first."""
    stand_ins, since = _stand_ins(operands), next_serial()
    sides = _recorded(record, stand_ins)
    results = [x.filled(0) for x in sides[0]]
    for side, own in zip(sides, (guard, 1 - guard), strict=True):
        carries = [*results, own]
        inputs, made = [*_stand_ins(carries), *stand_ins], [*side, guard.filled(0)]
        results = looped(inputs, made, [*carries, *operands], len(carries), 0, 1, False, since)[:-1]
    return results
