"""Native code that checks fields of Python objects at about a nanosecond each, where Python takes twenty."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

WORD = 8

# The table starts with four of CPython's functions, `None`, and the objects' place and count. Then come pairs of an
# address and the word that must be there, and the objects. The tuple is made first, since that may run the collector.
# After that no other code can run, so the objects are still there when they are taken.
_SOURCE = """
define ptr @check(ptr %table) nounwind {
entry:
  %header = load [7 x ptr], ptr %table
  %new_tuple = extractvalue [7 x ptr] %header, 0
  %set_item = extractvalue [7 x ptr] %header, 1
  %hold = extractvalue [7 x ptr] %header, 2
  %drop = extractvalue [7 x ptr] %header, 3
  %none = extractvalue [7 x ptr] %header, 4
  %objects = extractvalue [7 x ptr] %header, 5
  %count.word = extractvalue [7 x ptr] %header, 6
  %count = ptrtoint ptr %count.word to i64
  %pairs = getelementptr ptr, ptr %table, i64 7
  %tuple = call ptr %new_tuple(i64 %count)
  %failed = icmp eq ptr %tuple, null
  br i1 %failed, label %exit, label %compare
compare:
  %pair = phi ptr [%pairs, %entry], [%pair.next, %same]
  %address = load ptr, ptr %pair
  %expected.at = getelementptr i64, ptr %pair, i64 1
  %expected = load i64, ptr %expected.at
  %word = load i64, ptr %address
  %equal = icmp eq i64 %word, %expected
  br i1 %equal, label %same, label %differs
same:
  %pair.next = getelementptr i64, ptr %pair, i64 2
  %compared = icmp eq ptr %pair.next, %objects
  br i1 %compared, label %next, label %compare
differs:
  call void %drop(ptr %tuple)
  call void %hold(ptr %none)
  ret ptr %none
next:
  %number = phi i64 [0, %same], [%number.next, %take]
  %taken = icmp eq i64 %number, %count
  br i1 %taken, label %exit, label %take
take:
  %object.at = getelementptr ptr, ptr %objects, i64 %number
  %object = load ptr, ptr %object.at
  call void %hold(ptr %object)
  %status = call i32 %set_item(ptr %tuple, i64 %number, ptr %object)
  %number.next = add i64 %number, 1
  br label %next
exit:
  ret ptr %tuple
}
"""
_FUNCTIONS = "PyTuple_New", "PyTuple_SetItem", "Py_IncRef", "Py_DecRef"


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def offset_of(holder: object, held: object) -> int | None:
    """Where in an object its one pointer to another is."""
    found = [at for at in range(0, type(holder).__basicsize__, WORD) if word_at(id(holder) + at) == id(held)]
    return found[0] if len(found) == 1 else None


@functools.cache
def is_supported() -> bool:
    """Whether an object starts with its count of references, as it does in a 64-bit CPython that has a GIL."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != WORD:
        return False
    holder = [object()]
    address = id(holder[0])
    alone = word_at(address)
    holder *= 3
    return (alone, word_at(address)) == (1, 3)


@functools.cache
def _native() -> Callable[[Any], Any]:
    from parigrad.backends.cpu.jit import Jit, keep_forever  # A program on a GPU may need LLVM for nothing else.
    from parigrad.core.host import instruction_set

    keep_forever(library := Jit(instruction_set()).load(_SOURCE, ["check"]))
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(library.addresses[0])


def word_check(
    words: Sequence[tuple[int, int]], objects: Sequence[int], kept: object
) -> Callable[[], tuple[Any, ...] | None]:
    """Gives a function that gives the objects at these addresses if each word is as expected, and otherwise `None`.

    It stops at the first word that differs. So earlier words must prove that the memory of later ones, and of the
    objects, is still in use. The first must be in an object that is `kept`, which lives as long as the function.
    """
    header = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _FUNCTIONS]
    start = len(header) + 3 + 2 * len(words)
    table = (ctypes.c_uint64 * (start + len(objects)))()
    header += [id(None), ctypes.addressof(table) + WORD * start, len(objects)]
    table[:] = [*header, *(x for pair in words for x in pair), *objects]  # type: ignore[list-item]
    table.kept = kept  # type: ignore[attr-defined]
    return functools.partial(_native(), table)
