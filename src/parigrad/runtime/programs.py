"""Finds the program for uncompiled work: one made before, one shared by many shapes, or a new one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from parigrad.backends.base import Backend, Buffer
from parigrad.compiler.graph import Graph
from parigrad.compiler.pad import MOST_ELEMENTS
from parigrad.compiler.plan import make_padded_plan, make_plan
from parigrad.ops.registry import Node
from parigrad.runtime.extract import remembered
from parigrad.runtime.program import Program

_MOST_PROGRAMS, _MOST_PADDED, _MOST_OUTLINES = 1024, 128, 4096
_SHAPES_BEFORE_PADDING = 2
_RUNS_BEFORE_SPECIALISING = 200  # By then the tables have cost about as much time as compiling would.


@dataclass
class _Padded:
    program: Program
    tables: list[Buffer]
    runs: int = 0


_programs: OrderedDict[Hashable, Program] = OrderedDict()
_padded: OrderedDict[Hashable, _Padded] = OrderedDict()
_shapes_seen: OrderedDict[Hashable, list[int]] = OrderedDict()  # A count for each sequence of ops.


def _compilations(backend: Backend, pending: Sequence[Node]) -> list[int]:
    """A counter of how often these ops have needed new kernels. For large arrays it is not kept."""
    if any(node.size > MOST_ELEMENTS for node in pending):
        return [0]
    outline = backend.device, *[(node.op, node.dtype) for node in pending]
    return remembered(_shapes_seen, outline, lambda: [0], _MOST_OUTLINES)


def _load_padded(backend: Backend, graph: Graph) -> _Padded | None:
    if (made := make_padded_plan(graph, backend.target)) is None:
        return None
    buffers = [backend.allocate(table.nbytes) for table in made[1]]
    for buffer, table in zip(buffers, made[1], strict=True):
        backend.write(buffer, 0, table)
    return _Padded(Program(made[0], backend, replayed=False), buffers)


def program_for(
    backend: Backend, structure: Hashable, pending: Sequence[Node], graph: Callable[[], Graph]
) -> tuple[Program, list[Buffer]]:
    """The program, and the inputs that it needs after the graph's own. The caller holds the lock."""
    key = backend.device, structure
    if (program := _programs.get(key)) is not None:
        _programs.move_to_end(key)
        return program, []
    padded, compilations = _padded.get(key), _compilations(backend, pending)
    is_ragged = compilations[0] >= _SHAPES_BEFORE_PADDING
    if padded is None and is_ragged and (made := _load_padded(backend, graph())) is not None:
        padded = remembered(_padded, key, lambda: made, _MOST_PADDED)
    if padded is not None and padded.runs < _RUNS_BEFORE_SPECIALISING:
        padded.runs += 1
        return padded.program, padded.tables
    _padded.pop(key, None)
    before = backend.counters.kernels_compiled
    program = Program(make_plan(graph(), {}, backend.target), backend, replayed=False)
    compilations[0] += backend.counters.kernels_compiled > before
    return remembered(_programs, key, lambda: program, _MOST_PROGRAMS), []
