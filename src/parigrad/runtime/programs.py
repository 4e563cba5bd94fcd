"""Finds the program for uncompiled work: one made before, or a new one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from parigrad.backends.base import Backend
from parigrad.compiler.graph import Graph
from parigrad.compiler.plan import make_plan
from parigrad.runtime.extract import remembered
from parigrad.runtime.program import Program

_MOST_PROGRAMS = 1024

_programs: OrderedDict[Hashable, Program] = OrderedDict()


def program_for(backend: Backend, structure: Hashable, graph: Callable[[], Graph]) -> Program:
    """The caller holds the lock."""

    def load() -> Program:
        return Program(make_plan(graph(), {}, backend.target), backend, replayed=False)

    return remembered(_programs, (backend.device, structure), load, _MOST_PROGRAMS)
