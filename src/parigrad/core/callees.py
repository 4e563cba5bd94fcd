"""Finds the built-in function that a frame is calling, which has no frame of its own to say so."""

import collections
import dis
import functools
from types import CodeType, FrameType, ModuleType


def callee_of(frame: FrameType) -> object:
    """`None` unless the call names it through a variable and modules, as `exp(x)` and `math.exp(x)` do."""
    if not (names := _names_called(frame.f_code, frame.f_lasti)):
        return None
    found = collections.ChainMap(frame.f_locals, frame.f_globals).get(names[0])
    for name in names[1:]:
        found = vars(found).get(name) if isinstance(found, ModuleType) else None
    return found


@functools.lru_cache(256)
def _names_called(code: CodeType, offset: int) -> tuple[str, ...]:
    """The instructions that load a callee begin at the same place in the source as its call."""
    earlier = [(x, x.positions and x.positions[::2]) for x in dis.get_instructions(code) if x.offset <= offset]
    loads = [x for x, start in earlier if start == earlier[-1][1] and "LOAD_" in x.opname and x.opname != "LOAD_CONST"]
    names = [x.argval[0] if isinstance(x.argval, tuple) else x.argval for x in loads]
    return tuple(name for name in names if isinstance(name, str))
