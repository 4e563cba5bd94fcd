"""Groups the nodes of a legal graph into kernels.

Going backwards, each node joins the first kernel that reads it if it can be computed there in step. Going forwards,
a kernel then joins the last one that it reads from, or a sibling, if they walk the same elements.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from parigrad.core.shapes import ceil_div
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.op import Node
from parigrad.ir.specs import AnySpace
from parigrad.library.impl import Impl, choose_impl
from parigrad.library.loop.lowering import CONCAT_IN_STEP, parts_in_step, stored_type
from parigrad.library.lowered import PARTIAL_COLUMN_SUM, REDUCE, VIEW, as_view, is_free, is_one_element
from parigrad.library.target import Target
from parigrad.ops.casts import CAST
from parigrad.ops.indexing import TAKE
from parigrad.ops.sources import PLACEHOLDER, RESULT
from parigrad.ops.views import CONCAT

# How a kernel reads a node. Any other value names one path of views, by which each element is read at most once.
ALIGNED = "aligned"  # In the kernel's own order: element for element, or one element for each row.
STORED = "stored"  # In a way that needs the node in memory.

_MAX_MEMBERS = 96
_MAX_PARTIAL_COLUMN_SUMS = 4  # On a GPU each holds a row of totals in registers.
_MIN_SHARED_WALK = 1 << 22  # Elements. Fewer are read again from a cache, by a kernel that can run alongside.
_LONGEST_PATH = 8  # Each view on a path can add a round of divisions to the index of every element.


@dataclass(eq=False)
class FusionGroup:
    """One kernel. `size` counts the elements that it walks; for a column reduction, those of the result."""

    position: int
    size: int
    calls_after: int
    call: Node | None = None
    space: AnySpace | None = None
    members: list[Node] = field(default_factory=list)
    reads: dict[Node, Hashable] = field(default_factory=dict)
    extra_arguments: int = 0  # Beside `reads`: for results, and for single elements.

    @property
    def is_map(self) -> bool:
        return self.space is None and self.call is None

    @property
    def has_rows(self) -> bool:
        return self.space is not None and self.space.inner == 1

    @property
    def row_tiles(self) -> list[int]:
        """The rows in a row tile, for each of its row tile sums."""
        return [node.attrs["row_tile"] for node in self.members if node.op is PARTIAL_COLUMN_SUM]


def _is_call(node: Node) -> bool:
    return node.op.kind in ("composite", "opaque")


def _arguments(nodes: Iterable[Node], target: Target) -> int:
    """At most how many arguments a kernel needs to reach these nodes."""
    count = 0
    for node in nodes:
        while is_free(node) and node.inputs:
            node = node.inputs[0]
        if not is_free(node):
            nbytes = stored_type(node).nbytes
            count += 1 if nbytes <= target.argument_bytes else int(ceil_div(nbytes, target.argument_bytes))
    return count


def _rounds_biased_product(node: Node, target: Target) -> bool:
    """Whether it ends an epilogue without which a kernel would have to store its unrounded totals."""
    if node.op is not CAST or (total := node.inputs[0]).op.name != "add" or node.dtype.itemsize >= total.dtype.itemsize:
        return False
    base, layout = as_view(total.inputs[0])
    return _is_call(base) and layout.is_whole(base.size) and choose_impl(base, target, with_epilogue=True) is not None


def _note(accesses: dict[Any, Hashable], key: object, access: Hashable) -> None:
    accesses[key] = access if accesses.get(key, access) == access else STORED


def fuse(graph: ClosedGraph, target: Target) -> list[FusionGroup]:
    """The kernels in the order in which they run, each with its members in order and what it `reads` from memory."""
    return _merge_forwards(_Backwards(graph, target).run(), target)


class _Backwards:
    def __init__(self, graph: ClosedGraph, target: Target) -> None:
        self.nodes, self.outputs, self.target = graph.nodes(), set(graph.outputs), target
        self.readers: dict[Node, dict[FusionGroup, Hashable]] = {node: {} for node in self.nodes}
        self.groups: list[FusionGroup] = []
        self.calls = 0
        self.paths: dict[Hashable, int] = {}
        self.path_lengths: dict[Hashable, int] = {ALIGNED: 0}
        self.row_spaces: dict[Node, AnySpace] = {}  # For values with one element for each row of a reduction.
        for node in self.nodes:
            if node.op is REDUCE and node.attrs["space"].inner == 1:
                self.row_spaces[node] = node.attrs["space"]
            elif node.op is VIEW or node.op.kind == "elementwise":
                for operand in node.inputs:
                    if operand in self.row_spaces and operand.size == node.size:
                        self.row_spaces[node] = self.row_spaces[operand]

    def run(self) -> list[FusionGroup]:
        for position in reversed(range(len(self.nodes))):
            node = self.nodes[position]
            readers = self.readers[node]
            if is_free(node):
                for group, access in readers.items():
                    del group.reads[node]
                    group.extra_arguments += node.op is VIEW and is_one_element(node)
                    self._read_inputs(node, group, access)
            elif node.op is not PLACEHOLDER and node.op is not RESULT:
                first = min(readers, key=lambda reader: reader.position, default=None)
                if first is not None and self._join(node, first, readers):
                    group, access = first, first.reads.pop(node)
                else:
                    group, access = self._start(node, position), ALIGNED
                group.members.append(node)
                if node in self.outputs or set(readers) != {group}:
                    group.extra_arguments += _arguments([node], self.target)
                self.calls += _is_call(node)
                self._read_inputs(node, group, access)
        for group in self.groups:
            group.members.reverse()
        return self.groups[::-1]

    def _start(self, node: Node, position: int) -> FusionGroup:
        size = parts[0].size if (parts := parts_in_step(node)) else node.size
        group = FusionGroup(position, size, self.calls, node if _is_call(node) else None)
        if node.op is REDUCE or node.op is PARTIAL_COLUMN_SUM:
            self._take_space(group, node.attrs["space"])
        self.groups.append(group)
        return group

    @staticmethod
    def _take_space(group: FusionGroup, space: AnySpace) -> None:
        group.space, group.size = space, space.size if space.inner == 1 else space.outer * space.inner

    def _join(self, node: Node, group: FusionGroup, readers: dict[FusionGroup, Hashable]) -> bool:
        access = readers[group]
        arguments = group.extra_arguments + _arguments([*group.reads, *node.inputs], self.target)
        if access == STORED or len(group.members) >= _MAX_MEMBERS or arguments > self.target.max_arguments:
            return False
        if group.space is not None and _rounds_biased_product(node, self.target):
            return False
        if node.op is not REDUCE and not _is_call(node):
            if access != ALIGNED:
                return len(readers) == 1 and node not in self.outputs
            if node.size == group.size:
                return True
            if group.has_rows:
                assert group.space is not None
                return node.size == group.space.outer and self._shares_rows(node, group, readers)
            return node in self.row_spaces and self._join_rows(node, group, self.row_spaces[node], readers)
        # Work that frees a large input does not wait behind a matmul.
        if access != ALIGNED or group.calls_after != self.calls:
            return False
        if node.op is not REDUCE:
            if group.is_map and node.size == group.size and choose_impl(node, self.target, with_epilogue=True):
                group.call = node
            return group.call is node
        space = node.attrs["space"]
        if group.is_map and node.size == group.size:
            self._take_space(group, space)
            return True
        return group.space == space or (space.inner == 1 and self._join_rows(node, group, space, readers))

    def _join_rows(self, node: Node, group: FusionGroup, space: AnySpace, readers: dict[FusionGroup, Hashable]) -> bool:
        if group.is_map and group.size == space.size and self._shares_rows(node, group, readers):
            self._take_space(group, space)
            return True
        return False

    @staticmethod
    def _shares_rows(node: Node, group: FusionGroup, readers: dict[FusionGroup, Hashable]) -> bool:
        # A scalar that many kernels read, such as a clipping factor, gets its own, or they could not run together.
        return node.size > 1 or len(readers) == 1

    def _read_inputs(self, node: Node, group: FusionGroup, access: Hashable) -> None:
        for position, operand in enumerate(node.inputs):
            passed = self._passed_on(node, position, access)
            _note(self.readers[operand], group, passed)
            _note(group.reads, operand, passed)

    def _passed_on(self, node: Node, position: int, access: Hashable) -> Hashable:
        if access == STORED or _is_call(node) or (node.op is TAKE and position == 0):
            return STORED
        if node.inputs[position].op in (PARTIAL_COLUMN_SUM, CONCAT_IN_STEP):
            return STORED
        if node.op is VIEW:
            layout, size = node.attrs["layout"], node.inputs[0].size
            if layout.is_whole(size) or (access == ALIGNED and layout.is_aligned(size)):
                return access
            return STORED if layout.repeats else self._extended(access, layout)
        if node.op is TAKE or node.op is CONCAT:
            return self._extended(access, (node, position))
        if node.op is REDUCE and node.attrs["space"].inner > 1:
            return self._extended(access, node.attrs["space"])
        return access

    def _extended(self, access: Hashable, step: Hashable) -> Hashable:
        if self.path_lengths[access] == _LONGEST_PATH:
            return STORED
        path = self.paths.setdefault((access, step), len(self.paths))
        self.path_lengths[path] = self.path_lengths[access] + 1
        return path


def _merge_forwards(groups: list[FusionGroup], target: Target) -> list[FusionGroup]:
    home: dict[Node, FusionGroup] = {}
    siblings: dict[tuple[AnySpace, Node], FusionGroup] = {}
    walkers: dict[Node, FusionGroup] = {}
    kept: list[FusionGroup] = []
    for group in groups:
        producers = [
            home[made] for node in group.reads if (made := node.inputs[0] if node.op is RESULT else node) in home
        ]
        latest = max(producers, key=lambda producer: producer.position, default=None)
        choices = [latest] if latest is not None else []
        if group.space is not None:
            walked = [node for node in group.reads if not group.has_rows or node.size == group.size]
            beside = [siblings[key] for node in walked if (key := (group.space, node)) in siblings]
            beside = [choice for choice in beside if latest is None or latest.position < choice.position]
            choices = choices + [x for x in beside if x.row_tiles or group.row_tiles] if group.has_rows else beside
        elif group.is_map and target.gpu is not None:  # A gather joins the check of its indices.
            indices = [node for node, access in group.reads.items() if access != STORED and node.dtype.kind in "iu"]
            beside = [walkers[node] for node in indices if node in walkers and node.size >= _MIN_SHARED_WALK]
            beside = [choice for choice in beside if latest is None or latest.position < choice.position]
            choices += [choice for choice in beside if choice.calls_after == group.calls_after]
        host = next((choice for choice in choices if _can_absorb(choice, group, home, target)), None)
        if host is None:
            kept.append(host := group)
        else:
            host.members += group.members
            host.extra_arguments += group.extra_arguments
            host.space = host.space or group.space
            for node, access in group.reads.items():
                if home.get(node) is not host:
                    _note(host.reads, node, access)
        home.update(dict.fromkeys(group.members, host))
        if host.space is not None:
            siblings.update({(host.space, node): host for node in group.reads})
        if host.has_rows and host.call is None:
            walkers.update({node: host for node in group.reads if node.size == host.size})
    return kept


def _sums_block_tiles(call: Node, impl: Impl, group: FusionGroup) -> bool:
    """Whether the group is a map whose only sums are down the columns of the block tiles that this matmul makes."""
    return (
        impl.epilogue_row_tile is not None
        and group.space == (*call.shape, 1)
        and all(
            x.attrs["row_tile"] == impl.epilogue_row_tile if x.op is PARTIAL_COLUMN_SUM else x.size == group.size
            for x in group.members
        )
    )


def _can_absorb(host: FusionGroup, group: FusionGroup, home: dict[Node, FusionGroup], target: Target) -> bool:
    if group.call is not None or host.size != group.size:
        return False
    if host.call is not None:
        impl = choose_impl(host.call, target, with_epilogue=True)
        if impl is None or not (group.is_map or _sums_block_tiles(host.call, impl, group)):
            return False
    elif not (group.is_map or host.space == group.space or (host.is_map and group.has_rows)):
        return False
    if len(row_tiles := host.row_tiles + group.row_tiles) > _MAX_PARTIAL_COLUMN_SUMS or len(set(row_tiles)) > 1:
        return False
    arguments = host.extra_arguments + group.extra_arguments + _arguments(host.reads | group.reads, target)
    if len(host.members) + len(group.members) > _MAX_MEMBERS or arguments > target.max_arguments:
        return False
    return all(access == ALIGNED for node, access in group.reads.items() if home.get(node) is host)
