"""Makes many calls into C libraries at once, from generated code. Python would take longer than a launch for each."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from parigrad.core import host
from parigrad.core.sizes import Values, evaluator, is_sized

_MAX_ARGUMENTS = 16
_CALL_WORDS = 2 + _MAX_ARGUMENTS
_LOADS = "".join(
    f"  %at{n} = getelementptr i64, ptr %row, i64 {2 + n}\n  %x{n} = load i64, ptr %at{n}\n"
    for n in range(_MAX_ARGUMENTS)
)

# A relocation is four words: where a sum goes, a constant, and the numbers of two inputs. A call is whether it is
# wanted, the function, and its arguments. On every platform that has CUDA, an integer or a pointer takes one register
# or one word of the stack, and a function ignores any that follow its own. The result is 0, or tells what failed.
_SOURCE = f"""
define i64 @run_calls(ptr %relocations, i64 %count, ptr %inputs, ptr %calls, i64 %start, i64 %end) nounwind {{
entry:
  br label %next.sum
next.sum:
  %n = phi i64 [0, %entry], [%n.next, %sum]
  %more.sums = icmp slt i64 %n, %count
  br i1 %more.sums, label %sum, label %next.call
sum:
  %relocation.at = getelementptr [4 x i64], ptr %relocations, i64 %n
  %relocation = load {{ptr, i64, i64, i64}}, ptr %relocation.at
  %target = extractvalue {{ptr, i64, i64, i64}} %relocation, 0
  %constant = extractvalue {{ptr, i64, i64, i64}} %relocation, 1
  %first.number = extractvalue {{ptr, i64, i64, i64}} %relocation, 2
  %second.number = extractvalue {{ptr, i64, i64, i64}} %relocation, 3
  %first.at = getelementptr i64, ptr %inputs, i64 %first.number
  %second.at = getelementptr i64, ptr %inputs, i64 %second.number
  %first = load i64, ptr %first.at
  %second = load i64, ptr %second.at
  %both = add i64 %first, %second
  %total = add i64 %both, %constant
  store i64 %total, ptr %target
  %n.next = add i64 %n, 1
  br label %next.sum
next.call:
  %k = phi i64 [%start, %next.sum], [%k.next, %look], [%k.next, %call]
  %k.next = add i64 %k, 1
  %more.calls = icmp slt i64 %k, %end
  br i1 %more.calls, label %look, label %done
look:
  %row = getelementptr [{_CALL_WORDS} x i64], ptr %calls, i64 %k
  %wanted = load i64, ptr %row
  %is.wanted = icmp ne i64 %wanted, 0
  br i1 %is.wanted, label %call, label %next.call
call:
  %function.at = getelementptr i64, ptr %row, i64 1
  %function = load ptr, ptr %function.at
{_LOADS}
  %status = call i32 %function({", ".join(f"i64 %x{n}" for n in range(_MAX_ARGUMENTS))})
  %is.fine = icmp eq i32 %status, 0
  br i1 %is.fine, label %next.call, label %failed
failed:
  %high = shl i64 %k, 32
  %low = zext i32 %status to i64
  %failure = or i64 %high, %low
  ret i64 %failure
done:
  ret i64 0
}}
"""


@functools.cache
def _run_calls() -> Callable[..., int]:
    from parigrad.backends.cpu.jit import Jit, keep_forever  # Only now, since LLVM is slow to load.

    keep_forever(library := Jit(host.instruction_set()).load(_SOURCE, ["run_calls"]))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(library.addresses[0])


class Given(NamedTuple):
    """One of the numbers that each run is given, such as a buffer's address, plus an offset."""

    number: int
    offset: int = 0


Word: TypeAlias = int | Given  # Both may have run-time sizes.


class CFunction(NamedTuple):
    address: int
    check: Callable[[int], object]  # Raises the error for a status other than 0.


class CallTable:
    """It is filled by `block` and `call`, and then finished. Runs must take turns, since each rewrites its words."""

    def __init__(self, given: int) -> None:
        self._given, self._blocks = given, list[Any]()
        self._sizes: dict[int, int] = {}
        self._relocations: list[int] = []
        self._calls: list[Word] = []
        self.functions: list[CFunction] = []

    def block(self, words: Sequence[Word], room: int = 0) -> int:
        """The address of memory that holds these words of 64 bits during each run, and has `room` for so many."""
        self._blocks.append(memory := (ctypes.c_int64 * max(len(words), room))())
        for place, word in enumerate(words):
            source, offset = (1 + word.number, word.offset) if isinstance(word, Given) else (0, word)
            size = 1 + self._given + self._sizes.setdefault(offset, len(self._sizes)) if is_sized(offset) else 0
            if source or size:
                self._relocations += [ctypes.addressof(memory) + 8 * place, 0 if size else offset, source, size]
            else:
                memory[place] = offset
        return ctypes.addressof(memory)

    def call(self, function: CFunction, *arguments: Word, unless_zero: int = 1) -> None:
        self._calls += [unless_zero, function.address, *arguments, *[0] * (_MAX_ARGUMENTS - len(arguments))]
        self.functions.append(function)

    def finish(self) -> None:
        calls, self._calls = self.block(self._calls), []
        self._evaluate, count = evaluator(list(self._sizes)), self._given + len(self._sizes)
        inputs = self.block([], 1 + count)  # The first stays 0.
        self._pack = functools.partial(struct.Struct(f"{count}q").pack_into, self._blocks[-1], 8)
        relocations = self.block(self._relocations), len(self._relocations) // 4
        self._run, self._relocations = functools.partial(_run_calls(), *relocations, inputs, calls), []

    def set(self, values: Values, given: Sequence[int]) -> None:
        self._pack(*given, *self._evaluate(values))

    def run(self, start: int, end: int) -> None:
        """Makes these of the calls, with what was last `set`, and stops at the first that fails."""
        if failure := self._run(start, min(end, len(self.functions))):
            self.functions[failure >> 32].check(failure & 0xFFFFFFFF)
