"""The sizes that a `Graph` names. No block of code is open while one is built, so each finds its assumptions itself."""

import contextlib
import itertools
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from parigrad.core.errors import TraceError
from parigrad.core.modes import user_source
from parigrad.core.sizes.assumptions import Assumptions, Condition
from parigrad.core.sizes.polynomials import Polynomial, text_of, value_of, variables_of
from parigrad.core.sources import source_text
from parigrad.core.thread_settings import using_setting

_SIZES = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def _paths(*names: str) -> tuple[str, ...]:
    return tuple(_PACKAGE + name.replace("/", os.sep) for name in names)


# A graph is verified again for the sizes of each run. So a test that only takes a shortcut, or raises, needs no
# condition. In all our code that is so of a test for 0, in some of any test for equality, and in some of any bound.
_SHORTCUTS_FOR_EQUAL = _paths(
    "core/", "graph/", "ops/", "autodiff/", "library/", "compiler/", "tracing/", "arrays/contraction.py",
    "arrays/subscripts.py", "arrays/elementwise/shortcuts.py", "nn/functional/_attention.py",
)  # fmt: skip
_ONLY_CHECKS = _paths("core/shapes.py", "graph/schema.py", "graph/op.py", "ops/views.py")
# Sizes that many divisors and most limits allow come first.
_CANDIDATES = (12, 24, 8, 16, 48, 6, 4, 32, 64, 96, 2, 3, *(3 << n for n in range(6, 30, 2)))

_numbers = itertools.count(1 << 31)  # Beyond those of any trace's variables.
_owners: weakref.WeakValueDictionary[int, "NamedSizes"] = weakref.WeakValueDictionary()
unfinished: set[weakref.ref["NamedSizes"]] = set()  # Those of the graphs that are being built.


class _ConditionSwitch(threading.local):
    is_on = True


_switch = _ConditionSwitch()


class _Values(dict[int, int]):
    def __missing__(self, number: int) -> NoReturn:
        raise TraceError("a named size of one graph met a size of another. Use each placeholder in its own graph.")


class NamedSizes(Assumptions):
    """Comparisons are answered for example values, which may change so long as every earlier answer stays true."""

    def __init__(self, examples: Mapping[str, int]) -> None:
        super().__init__((), self._refuse)
        self.values: Any = _Values()
        self.names: dict[int, str] = {}
        self._examples = examples

    def number_of(self, name: str) -> int:
        if name not in self.names.values():
            self.names[number := next(_numbers)], _owners[number] = name, self
            self.values[number] = self._examples.get(name, _CANDIDATES[0])
            unfinished.add(weakref.ref(self, unfinished.discard))
        return next(number for number, own in self.names.items() if own == name)

    def finish(self) -> None:
        unfinished.discard(weakref.ref(self))

    def text_of(self, p: Polynomial) -> str:
        return re.sub(r"s(\d+)_from_0", lambda found: self.names.get(int(found[1]), "?"), text_of(p))

    def pin(self, p: Polynomial) -> NoReturn:
        place = source_text(user_source())
        raise TraceError(
            f"{place} needs the value of {self.text_of(p)}, which each run of the graph chooses. Use x.shape[0] "
            "for len(x), pg.scan for a loop, and pg.asarray(size, pg.float32) for arithmetic that gives no integer."
        )

    def _refuse(self, size: Any) -> NoReturn:
        self.pin(size.polynomial)

    def is_zero(self, p: Polynomial) -> bool:
        if all(atom[0] == "var" for monomial, _ in p for atom in monomial):  # Examples are equal only by chance.
            self.prefer(p, lambda value: value != 0)
        return super().is_zero(p)

    def prefer(self, p: Polynomial, is_wanted: Callable[[int], bool]) -> None:
        if is_wanted(value_of(p, self.values)):
            return
        for value, number in itertools.product(_CANDIDATES, sorted(variables_of(p), reverse=True)):
            values: Any = _Values(self.values | {number: value})
            if self.conditions.hold(values) and is_wanted(value_of(p, values)):
                self.values = values
                return

    def require(self, *conditions: Condition) -> None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_SIZES):
            frame = frame.f_back
        file = frame.f_code.co_filename
        for each in conditions if _switch.is_on else ():
            if not _is_needless(each, file):
                super().require(each)


def _is_needless(condition: Condition, file: str) -> bool:
    p, _, most, excluded = condition
    is_polynomial = all(atom[0] == "var" for atoms, _ in p for atom in atoms)
    if file.startswith(_ONLY_CHECKS):
        return most == math.inf
    if not (excluded and is_polynomial):
        return False
    is_test_for_0 = excluded == (0,) and all(factor > 0 for _, factor in p)
    return file.startswith(_SHORTCUTS_FOR_EQUAL) or (is_test_for_0 and file.startswith(_PACKAGE))


def owner_of(p: Polynomial) -> NamedSizes | None:
    return _owners.get(max(variables_of(p), default=0)) if _owners else None


@contextlib.contextmanager
def right_for_any_answer() -> Iterator[None]:
    """For a choice that changes at most a result's last bits. It needs a guard in a trace, and none in a file."""
    with using_setting(_switch, "is_on", False):
        yield
