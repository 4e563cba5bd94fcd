"""The loop: one op, whatever its length, that runs a closed graph for each slice of some arrays.

A `guarded` loop has only carries and constants, and ends early once its last carry, the guard, is 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from parigrad.autodiff.batching import LoopSteps
from parigrad.core.dtypes import ORDERED, int32, is_complex
from parigrad.core.errors import ArgumentError, DeviceError
from parigrad.core.modes import modes, using_mode
from parigrad.graph.closed import substitute
from parigrad.graph.node import ArrayType, ancestors
from parigrad.graph.op import Node, define_op
from parigrad.graph.schema import BOOL, FLAG, SIZE, SizeParts, check_dtype, check_type, instance_of, integer
from parigrad.graph.structure import Resizer, structure_of
from parigrad.ops.complex import from_pairs, pairs
from parigrad.ops.sources import RESULT, TRANSFER, placeholder

MAX_LENGTH = 1 << 31
ENDLESS = 1 << 62  # The length of a loop that only its guard ends.

T = TypeVar("T")
Step = Callable[[Sequence[Node], Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]


class Body:
    """A closed graph from (carries, slices, constants) to (carries, slices of results). Equal structure is equality."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], carries: int, slices: int) -> None:
        self.inputs, self.outputs, self.carries, self.slices = tuple(inputs), tuple(outputs), carries, slices
        given = set(inputs)
        self.nodes = [node for node in ancestors(outputs) if node not in given]
        skeleton, self.sizes = structure_of([*inputs], self.nodes, outputs, with_sources=False)
        self.skeleton = carries, slices, skeleton
        self._hash = hash((self.skeleton, self.sizes))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Body) or self._hash != other._hash:  # So that unlike sizes take no guard.
            return False
        return self.skeleton == other.skeleton and self.sizes == other.sizes

    def __call__(self, *inputs: Node) -> list[Node]:
        """One step, recorded anew on these inputs."""
        copies = substitute(self.nodes, dict(zip(self.inputs, inputs, strict=True)))
        return [copies[node] for node in self.outputs]

    def resized(self, sizes: Sequence[int]) -> Body:
        """With these in place of its `sizes`."""
        resizer = Resizer(sizes)
        copies = {node: placeholder(resizer.type_of(node), node.device) for node in self.inputs}
        for node in self.nodes:
            copies[node] = resizer.copy(node, [copies[x] for x in node.inputs])
        return Body([copies[x] for x in self.inputs], [copies[x] for x in self.outputs], self.carries, self.slices)

    def split(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Something for each input, as those of the carries, of the slices and of the constants."""
        end = self.carries + self.slices
        return list(items[: self.carries]), list(items[self.carries : end]), list(items[end:])


def _type(*operands: Node, body: Body, length: int, reverse: bool, guarded: bool = False) -> list[ArrayType]:
    stacked = [ArrayType((length, *node.shape), node.dtype) for node in body.outputs[body.carries :]]
    return [node.type for node in operands[: body.carries]] + stacked


def _check(*operands: Node, body: Body, length: int, reverse: bool, guarded: bool = False) -> None:
    counts_fit = body.carries + body.slices <= len(operands) == len(body.inputs)
    if not counts_fit or len(body.outputs) < max(body.carries, 1):
        raise ArgumentError("loop: its counts do not fit its operands.")
    for number, (operand, inner) in enumerate(zip(operands, body.inputs, strict=True)):
        is_sliced = body.carries <= number < body.carries + body.slices
        check_dtype("loop", operand.dtype, ORDERED)
        check_type("loop", f"operand {number}", operand, (length,) * is_sliced + inner.shape, inner.dtype)
    for number, output in enumerate(body.outputs):
        check_dtype("loop", output.dtype, ORDERED)
        if number < body.carries:
            check_type("loop", f"carry {number}", output, *body.inputs[number].type)
    if guarded:
        if body.slices or len(body.outputs) != body.carries:
            raise ArgumentError("loop: a guarded loop has no slices and no stacked results.")
        check_type("loop", "guard", body.outputs[-1], (), int32)
    elif length == ENDLESS:
        raise ArgumentError("loop: it needs a length or a guard.")


# Its derivatives and its batching rule transform the body, so they are in transforms.py.
LOOP = define_op(
    "loop",
    "opaque",
    _type,
    operands="operands*",
    attrs={
        "body": instance_of(Body)._replace(sizes=SizeParts(lambda body: (body.sizes, body.skeleton), Body.resized)),
        "length": integer(1)._replace(sizes=SIZE.sizes),
        "reverse": BOOL,
        "guarded": FLAG,
    },
    check=_check,
    checks_indices=True,
)


def _is_own_work(node: Node, since: int) -> bool:
    if node.op is RESULT and node.inputs:
        node = node.inputs[0]
    return node.serial >= since and bool(node.inputs) and node.buffer is None and node.op is not TRANSFER


def _close(
    inputs: Sequence[Node], outputs: Sequence[Node], since: int | None
) -> tuple[list[Node], list[Node], list[Node]]:
    """Cuts out what depends on the inputs: gives its own inputs and outputs, and the outer nodes that it also reads.

    It also keeps the work that was recorded `since` that serial number, which must not run if no step does.
    """
    nodes, varying = ancestors(outputs), set(inputs)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
    needed = set(outputs)
    inside: list[Node] = []
    outside: list[Node] = []
    for node in reversed(nodes):
        if node in needed and node not in inputs:
            # A view costs nothing inside, where outside it would be stored.
            is_inside = node in varying or (node.op.kind == "view" and node.buffer is None)
            is_inside = is_inside or (since is not None and _is_own_work(node, since))
            (inside if is_inside else outside).append(node)
            needed.update(node.inputs if is_inside else ())
    outside.reverse()
    copies = {node: placeholder(node.type, node.device) for node in (*inputs, *outside)}
    own = list(copies.values())
    copies = substitute(inside[::-1], copies)
    return own, [copies[node] for node in outputs], outside


def _as_real(x: Node) -> Node:
    return pairs(x) if is_complex(x.dtype) else x


def _like(x: Node, original: Node) -> Node:
    return from_pairs(x) if is_complex(original.dtype) else x


def loop(step: Step, carries: Sequence[Node], xs: Sequence[Node], length: int, reverse: bool) -> list[Node]:
    """The last carries and the stacked results of `step(carries, slices)`, which is called once, on placeholders."""
    starts = [placeholder(node.type, node.device) for node in carries]
    slices = [placeholder(ArrayType(x.shape[1:], x.dtype), x.device) for x in xs]
    with using_mode("holds_backlog", True):
        ends, ys = step(starts, slices)
    # A carry that no step changes is a constant, which a derivative need not store for each step, nor `vmap` repeat.
    moving = [n for n, end in enumerate(ends) if end is not starts[n]]
    fixed = [n for n, end in enumerate(ends) if end is starts[n]]
    if length == 0 or not (moving or ys):
        return [*carries, *(y.filled(0, (length, *y.shape)) for y in ys)]
    inputs = [*(starts[n] for n in moving), *slices, *(starts[n] for n in fixed)]
    operands = [*(carries[n] for n in moving), *xs, *(carries[n] for n in fixed)]
    results = looped(inputs, [*(ends[n] for n in moving), *ys], operands, len(moving), len(xs), length, reverse)
    last = dict(zip(moving, results, strict=False))
    return [*(last.get(n, x) for n, x in enumerate(carries)), *results[len(moving) :]]


def followed_loop(
    steps: LoopSteps, step: Step, carries: Sequence[Node], xs: Sequence[Node], reverse: bool
) -> list[Node]:
    """As `loop`, and it delivers what the step awaits, in the order in which the steps run."""

    def followed(starts: Sequence[Node], slices: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        with steps.following([*starts, *slices]):
            ends, ys = step(starts, slices)
        return ends, [*ys, *steps.awaited()]

    with steps:
        results = loop(followed, carries, xs, count := steps.count, reverse)
        own = len(results) - len(steps.awaited())
        if count:
            steps.deliver([x.slice(0, count - 1, count, -1) if reverse else x for x in results[own:]])
    return results[:own]


def loop_or_step(step: Step, carries: Sequence[Node], xs: Sequence[Node], reverse: bool) -> list[Node]:
    """A `loop` along `xs`, or if they have one slice just that step, which can then fuse with its neighbours."""
    if (length := xs[0].shape[0]) != 1:
        return loop(step, carries, xs, length, reverse)
    ends, ys = step(carries, [x.reshape(x.shape[1:]) for x in xs])
    return [*ends, *(y.reshape((1, *y.shape)) for y in ys)]


def looped(
    given: list[Node],
    made: list[Node],
    operands: list[Node],
    carries: int,
    slices: int,
    length: int,
    reverse: bool,
    since: int | None = None,
) -> list[Node]:
    """The loop from the placeholders `given` to `made`. A guarded one says `since` when its step was recorded."""
    inputs, outputs, constants = _close(given, made, since)
    operands = [_as_real(node) for node in (*operands, *constants)]
    if any(is_complex(node.dtype) for node in (*inputs, *outputs)):  # The loop's own arrays are real, as kernels' are.
        whole = Body(inputs, outputs, carries, slices)
        inputs = [placeholder(_as_real(node).type, node.device) for node in whole.inputs]
        outputs = [*map(_as_real, whole(*map(_like, inputs, whole.inputs)))]
    if modes.derivatives and since is None:
        # A derivative needs each step's carries. If none is taken, the compiler drops them.
        outputs += [node for node in inputs[:carries] if node not in outputs[carries:]]
    body = Body(inputs, outputs, carries, slices)
    if strays := [node for node in body.nodes if node.device is not operands[0].device]:
        name = "scan" if since is None else "cond or while_loop"
        raise DeviceError(f"{name}: a step uses {operands[0].device} and {strays[0].device}. Keep it to one device.")
    node = LOOP(*operands, body=body, length=length, reverse=reverse, guarded=since is not None)
    return [_like(RESULT(node, index=index), x) for index, x in enumerate(made)]
