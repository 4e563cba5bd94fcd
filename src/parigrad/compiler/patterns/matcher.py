"""What the patterns ask of a graph: who uses a node, what made it, and which number it holds."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from parigrad.compiler.patterns.extents import are_equal
from parigrad.compiler.patterns.ratios import Ratio
from parigrad.compiler.patterns.scalars import KnownScalar
from parigrad.core.dtypes import DType, bfloat16, float32, float64, is_float, widened
from parigrad.core.shapes import Shape
from parigrad.core.sizes import has_sizes
from parigrad.core.symbols import applied
from parigrad.graph.op import Node, Op
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import COPY, DIVIDE, MULTIPLY
from parigrad.ops.reductions import SUM
from parigrad.ops.sources import CONSTANT, IOTA, SIZE
from parigrad.ops.views import BROADCAST, RESHAPE, SLICE, SPLIT

# Arithmetic in a float of less range overflows where a fused op's does not, so it is never part of a pattern.
_FULL_RANGE = float32, bfloat16, float64
_DEEPEST = 12
_LONGEST_CHAIN = 24


class Match(NamedTuple):
    root: Node  # The last op as written.
    replacement: Node  # A new node of the same type.


def is_free_cast(node: Node) -> bool:
    """Whether it is a cast that changes at most the rounding, which a pattern may leave out."""
    is_cast = node.op is CAST and bool(node.inputs) and not node.exact
    return is_cast and {node.dtype, node.inputs[0].dtype} == {float32, bfloat16}


def uncast(node: Node) -> Node:
    while is_free_cast(node):
        node = node.inputs[0]
    return node


def unwidened(node: Node) -> Node:
    """The same values, in the narrowest dtype that they had. A cast that rounds a layer's input must stay."""
    while node.op is CAST and node.inputs and is_float(node.dtype):
        (x,) = node.inputs
        if widened(x.dtype) is not node.dtype and (x := unwidened(x)).dtype is not node.dtype:
            break
        node = x
    return node


def unshaped(node: Node) -> Node:
    """The same elements in the same order, in whatever shape they were made."""
    while (node := uncast(node)).op in (RESHAPE, BROADCAST) and node.inputs and node.inputs[0].size == node.size:
        node = node.inputs[0]
    return node


def unbroadcast(node: Node) -> tuple[Node, Shape]:
    """What was broadcast, and its shape with as many axes as the node has."""
    rank = node.ndim
    while node.op is BROADCAST and node.inputs:
        node = node.inputs[0]
    return node, (1,) * (rank - node.ndim) + node.shape


def operands(node: Node, op: Op) -> tuple[Node, ...]:
    """The operands of this op if it made the node, apart from casts. Otherwise none."""
    node = uncast(node)
    return node.inputs if node.op is op and node.dtype in _FULL_RANGE and not node.exact else ()


def either_order(node: Node, op: Op) -> list[tuple[Node, ...]]:
    """The operands of a commutative op, both ways round."""
    return [pair, pair[::-1]] if (pair := operands(node, op)) else []


def are_same(a: Node, b: Node, depth: int = _DEEPEST) -> bool:
    """Whether they are the same work. On a tape, equal nodes are not yet shared, and each copy is its own variable."""
    if a is b:
        return True
    if not depth or a.op is not b.op or a.op is COPY or a.dtype is not b.dtype:
        return False
    if a.op is SLICE and has_sizes(bounds := [(*x.shape, x.attrs["start"]) for x in (a, b)]):
        is_alike = all(a.attrs[name] == b.attrs[name] for name in ("axis", "step"))
        return is_alike and _have_same_inputs(a, b, depth) and are_equal(*bounds)
    if a.shape != b.shape or a.attrs != b.attrs:
        return False
    if not a.inputs:
        return a.op is CONSTANT or a.op is IOTA or a.op is SIZE
    is_pure = a.op.kind in ("elementwise", "view", "reduce") or a.op is SPLIT or a.op.name == "result"
    return is_pure and _have_same_inputs(a, b, depth)


def _have_same_inputs(a: Node, b: Node, depth: int) -> bool:
    pairs = zip(a.inputs, b.inputs, strict=True)
    return 0 < len(a.inputs) == len(b.inputs) and all(are_same(x, y, depth - 1) for x, y in pairs)


def holds(node: Node, x: Node) -> bool:
    """Whether the node has the values of `x`, which is `unwidened`."""
    return are_same(unwidened(node), x)


def is_close(written: float, wanted: float, dtype: DType) -> bool:
    """Whether a constant, or a product of two, differs from the wanted one by rounding alone."""
    tolerance = 2.0**-50 if dtype is float64 else 2.0**-22
    if isinstance(written, Ratio):
        return written.is_close(wanted, tolerance)
    return applied(functools.partial(math.isclose, rel_tol=tolerance), written, wanted)


# Each step is a multiplication or a division, by a positive number.
Scaling = list[tuple[Op, KnownScalar]]


def factor_of(scaling: Scaling) -> Any:
    factor = 1.0
    for op, scalar in scaling:
        factor = factor * scalar.number() if op is MULTIPLY else factor / scalar.number()
    return factor


class Matcher:
    """`stands_for` maps a placeholder to the node outside the graph that gives its values, such as a loop's operand."""

    def __init__(self, nodes: Iterable[Node], outputs: Iterable[Node], stands_for: Mapping[Node, Node]) -> None:
        self.outputs, self.stands_for = set(outputs), stands_for
        # What a match also needs of its numbers. Asked last, they take no guards in what is no such layer anyway.
        self.conditions: list[Callable[[], bool]] = []
        self._scalars: dict[Node, KnownScalar | None] = {}
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            self.add_uses(node)

    def add_uses(self, node: Node) -> None:
        for operand in node.inputs:
            self.users[operand].append(node)

    def drop_uses(self, node: Node, inputs: Sequence[Node]) -> None:
        """Forgets that the node reads these inputs, and the uses of whatever is then dead."""
        pending = [(node, operand) for operand in inputs]
        while pending:
            user, operand = pending.pop()
            if user in (users := self.users[operand]):
                users.remove(user)
                if not users and operand not in self.outputs:
                    pending += [(operand, x) for x in operand.inputs]

    def has_one_use(self, node: Node) -> bool:
        return len(self.users[node]) == 1 and node not in self.outputs

    def sole_users(self, node: Node) -> list[Node]:
        """The node's only user, then that one's, and so on, as far as the first that is a kernel of its own."""
        chain: list[Node] = []
        while self.has_one_use(node) and len(chain) < _LONGEST_CHAIN and (node := self.users[node][0]).inputs:
            if node.exact:
                break
            chain.append(node)
            if node.op.kind not in ("elementwise", "view"):
                break
        return chain

    def roots_after(self, node: Node) -> list[Node]:
        """Where a pattern that alone uses the node may end, the furthest first. A cast that widens is no part of it."""
        ends = [x for x in self.sole_users(node) if x.op.kind == "elementwise"]
        return [x for x in reversed(ends) if x.op is not CAST or x.dtype is bfloat16]

    def only_feeds(self, node: Node, root: Node) -> bool:
        """Whether nothing needs the node but by way of the root. If something does, a rewrite would not pay."""
        pending, seen = [node], {root}
        while pending:
            if (node := pending.pop()) not in seen:
                if node in self.outputs or node.serial > root.serial:
                    return False
                seen.add(node)
                pending += self.users[node]
        return True

    def scalar(self, node: Node, depth: int = _DEEPEST) -> KnownScalar | None:
        """The one that fills the node, or `None` if none is known to."""
        if (known := self._scalars.get(node)) is None:
            known = self._scalars[node] = self._found_scalar(node, depth)
        return known

    def _found_scalar(self, node: Node, depth: int) -> KnownScalar | None:
        if node in self.stands_for:
            if (outer := self.scalar(self.stands_for[node], depth)) is None or not outer.needs_inputs:
                return outer
            return KnownScalar(node, (), outer.exact() if outer.value is None else outer.value)
        if not node.inputs:
            return KnownScalar.of_leaf(node)
        if node.op.kind == "view":
            return self.scalar(node.inputs[0], depth)
        if not depth or node.op.kind != "elementwise" or node.op is COPY or node.op.reference is None:
            return None
        scalars = []
        for operand in node.inputs:
            if (scalar := self.scalar(operand, depth - 1)) is None:
                return None
            scalars.append(scalar)
        return KnownScalar.of_op(node, scalars)

    def real(self, node: Node) -> KnownScalar | None:
        return None if node.dtype.kind == "c" else self.scalar(node)

    def number(self, node: Node) -> Any:
        """As `KnownScalar.number`, or `None`."""
        return (scalar := self.real(node)) and scalar.number()

    def scaled(
        self, node: Node, skip: Callable[[Node], Node] = uncast, keeps_mean: bool = False
    ) -> tuple[Scaling, Node]:
        """The node as another one that is scaled. `skip` says what may lie between the steps."""
        product, quotient = either_order(skip(node), MULTIPLY), operands(skip(node), DIVIDE)
        for x, other in product or [quotient] * bool(quotient):
            if keeps_mean and unshaped(x).op is SUM:
                continue
            if (scalar := self.real(other)) is not None and 0 < scalar.number() < math.inf:
                scaling, x = self.scaled(x, skip, keeps_mean)
                return [*scaling, (MULTIPLY if product else DIVIDE, scalar)], x
        return [], node


class Rows(NamedTuple):
    """An array's shape, and the axes along which a layer reduces it. Fused ops work along the last axis alone."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def are_trailing(self) -> bool:
        return self.axes == tuple(range(len(self.shape) - len(self.axes), len(self.shape)))

    @property
    def can_be_fused(self) -> bool:
        return self.length > 1 and 0 not in self.shape and (self.are_trailing or len(self.axes) == 1)

    def statistic(self, node: Node) -> Node | None:
        """If the node repeats one value for each row, what made those values."""
        base, shape = unbroadcast(uncast(node))
        kept = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(self.shape))
        return unshaped(base) if node.shape == self.shape and shape == kept else None

    def vector(self, node: Node) -> Node | None:
        """If the node is the same in all rows, that row."""
        base, shape = unbroadcast(node)
        one = tuple(extent if axis in self.axes else 1 for axis, extent in enumerate(self.shape))
        if node.shape != self.shape or any(own > most for own, most in zip(shape, one, strict=True)):
            return None
        base = unwidened(base)
        return (base if base.size == self.length else base.reshape(shape).broadcast_to(one)).reshape((self.length,))

    def apply(self, layer: Callable[[Node], Node], x: Node) -> Node:
        if self.are_trailing:
            return layer(x.reshape((*self.shape[: self.axes[0]], self.length))).reshape(self.shape)
        order = [*(axis for axis in range(x.ndim) if axis not in self.axes), *self.axes]
        return layer(x.permute(*order)).permute(*map(order.index, range(x.ndim)))


def in_written_precision(x: Node, *written: Node) -> Node:
    """A GPU takes quicker functions for a low-precision input, which is right only if these ops rounded as coarsely."""
    return x if all(node.dtype is x.dtype for node in written) else x.wide()
