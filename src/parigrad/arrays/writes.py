"""Finds writes that were meant for another array. Slices are copies here, where NumPy and PyTorch have views."""

import dis
import sys
import weakref
from types import FrameType
from typing import Any

from parigrad.arrays.array import Array, Instruction
from parigrad.core.errors import LostWriteError
from parigrad.core.modes import Source, user_source
from parigrad.runtime.lost_writes import expect_use, note_use

_ASSIGNS_ITEM = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}
_ENDS_STATEMENT = {code for name, code in dis.opmap.items() if name.startswith(("STORE_", "POP_"))}


def view_of(copy: Array, base: object) -> Array:
    """Marks and gives `copy`, a new array that other libraries would make as a view of `base`."""
    if isinstance(base, Array):
        outer = getattr(base, "_base", None)
        copy._base = outer if outer is not None and outer() is not None else weakref.ref(base)
    return copy


def note_write(array: Array) -> None:
    """After the user's write. One to a view, while its base lives, must be followed by a use of the view."""
    base = getattr(array, "_base", None)
    if base is None or base() is None:
        return
    source = user_source()
    if hasattr(array, "_read_at") and not _in_one_statement(array._read_at, _instruction_at(source)):
        array._base = None  # It was used, so it is a variable of its own, whose last update may well be idle.
    else:
        expect_use(array, source)
        array.__class__ = _Unused


def _first_read(name: str) -> property:
    def read(array: Array) -> Any:
        note_use(array)
        array.__class__ = Array
        array._read_at = _instruction_at(user_source())
        return getattr(array, name)

    return property(read, vars(Array)[name].__set__)


class _Unused(Array):
    """The class of a view from a write until the next read, so that no other array pays for watching reads."""

    __slots__ = ()
    _node: Any = _first_read("_node")
    _value: Any = _first_read("_value")


_Unused.__name__ = "Array"  # Error messages name the types of their arguments.


def _instruction_at(source: Source) -> Instruction | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != source[0]:
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lasti)


def _in_one_statement(read: Instruction | None, write: Instruction | None) -> bool:
    """Then the read only served the write, as in `row /= row.std()`."""
    if read is None or write is None or read[0] is not write[0] or read[1] > write[1]:
        return False
    return _ENDS_STATEMENT.isdisjoint(read[0].co_code[read[1] : write[1] : 2])


def check_result_is_kept(name: str, caller: FrameType) -> None:
    """For a call that writes in place in other libraries, and so is made there as a statement."""
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    if next((code for code in following if code != dis.opmap["CACHE"]), None) == dis.opmap["POP_TOP"]:
        raise LostWriteError(
            f"{caller.f_code.co_filename}:{caller.f_lineno} drops the result of {name}, which gives a new array and "
            "leaves its argument as it was. Assign the result."
        )


class _Probe:
    def __setitem__(self, counts: list[int], value: None) -> None:
        counts.append(sys.getrefcount(self))


def _references_to_temporary() -> int:
    counts: list[int] = []
    _Probe()[counts] = None
    return min(counts[0], 3)  # The caller's stack, `self` and the argument. A debugger may hold more.


TEMPORARY_REFERENCES = _references_to_temporary()


def check_named(array: Array, caller: FrameType) -> None:
    """For an array with no more references than a temporary. From Python 3.14 on, a local variable has as few."""
    if caller.f_code.co_code[caller.f_lasti] in _ASSIGNS_ITEM and id(array) not in map(id, caller.f_locals.values()):
        raise LostWriteError(
            f"{caller.f_code.co_filename}:{caller.f_lineno} writes to an array that has no name, so nothing would "
            "change: slices, reshapes and transposes are copies. Index the array once, as in x[i, j] = v for "
            "x[i][j] = v, or name the copy, write to it, and assign it back."
        )
