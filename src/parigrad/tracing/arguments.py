"""A call's arguments: flattened as a pytree, shown to a trace, and changed as the function asks."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from parigrad.arrays.array import Array
from parigrad.arrays.operands import device_among
from parigrad.arrays.writes import note_write
from parigrad.core.devices import Device
from parigrad.core.trees import Parts, assembled, flatten, parts_of, refill
from parigrad.tracing.foreign_arrays import converted, write_back
from parigrad.tracing.state.values import is_foreign_array

_ARRAYS = frozenset([Array])


class CallArguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tree: Hashable
    given: Sequence[Any]  # The leaves as the caller gave them.
    values: list[Any]  # The function, and then the leaves with other libraries' arrays made ours.

    @property
    def has_converted(self) -> bool:
        return any(
            isinstance(new, Array) and new is not old for new, old in zip(self.values[1:], self.given, strict=True)
        )


@functools.lru_cache(64)
def _plain_tree(count: int) -> Hashable:
    return flatten(((None,) * count, {}))[1]


def call_of(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    device: Callable[[], Device | None] | None = None,
    converts: bool = True,
) -> CallArguments:
    if not kwargs and _ARRAYS.issuperset(map(type, args)):
        return tuple.__new__(CallArguments, (args, kwargs, _plain_tree(len(args)), args, [f, *args]))
    given, tree = flatten((args, kwargs), keeps_types=True)
    foreign = {id(leaf): leaf for leaf in given if converts and is_foreign_array(type(leaf))}
    if not foreign:
        return CallArguments(args, kwargs, tree, given, [f, *given])
    place = (device and device()) or device_among(*given)
    ours = {key: converted(leaf, place) for key, leaf in foreign.items()}
    return CallArguments(args, kwargs, tree, given, [f, *[ours.get(id(leaf), leaf) for leaf in given]])


def pass_on_writes(call: CallArguments, written: Iterable[tuple[int, bool]]) -> None:
    """For the leaves that the function changed in place, each with whether it then used the new values."""
    for number, was_used in written:
        if (source := call.given[number]) is not (array := call.values[number + 1]):
            write_back(source, array)
        elif not was_used and any(array is arg for arg in call.args):
            note_write(array)


class _ArgumentContainer(NamedTuple):
    original: Any
    before: Parts
    shown: Any  # The original itself, unless a leaf in it was replaced.
    shown_before: Parts


class TracedArguments:
    """The arguments with the call's values as leaves. A container whose leaves all stay is the caller's own."""

    def __init__(self, call: CallArguments) -> None:
        leaves = call.values[1:]
        self._has_converted = call.has_converted
        self._containers: dict[int, _ArgumentContainer] = {}
        self._originals = {id(new): old for new, old in zip(leaves, call.given, strict=True) if new is not old}
        self.args, self.kwargs = self._with_leaves((call.args, call.kwargs), call.tree, iter(leaves))

    def _with_leaves(self, tree: Any, structure: Any, leaves: Iterator[Any]) -> Any:
        if structure is None:
            return next(leaves)
        parts = parts_of(tree, keeps_types=True)
        assert parts is not None
        items = [self._with_leaves(*pair, leaves) for pair in zip(parts.items, structure[2], strict=True)]
        if id(tree) not in self._containers:
            shown = tree if all(map(operator.is_, items, parts.items)) else assembled(parts.kind, parts.keys, items)
            self._containers[id(tree)] = _ArgumentContainer(tree, parts, shown, parts._replace(items=items))
            self._originals[id(shown)] = tree
        return self._containers[id(tree)].shown

    def classes(self) -> list[type]:
        return list(dict.fromkeys(type(each.original) for each in self._containers.values()))

    def copied_for_arrays(self) -> list[Any]:
        """The caller's containers of which the function sees copies, and so would miss other changes to them."""
        copied = [each.original for each in self._containers.values() if each.shown is not each.original]
        return [container for container in copied if self._has_converted and not isinstance(container, tuple)]

    def holds(self, container: Any) -> bool:
        return id(container) in self._originals and not isinstance(container, tuple)

    def is_returned(self, result: Any) -> bool:
        return any(map(self.holds, result if type(result) is tuple else (result,)))

    def as_callers(self, result: Any) -> Any:
        return tuple(map(self.as_callers, result)) if type(result) is tuple else self._originals.get(id(result), result)

    def pass_on_changes(self) -> list[Callable[[], None]]:
        """Does to the caller's containers what the function did to those that it was shown. Gives what undoes that."""
        undos: list[Callable[[], None]] = []
        for original, before, shown, shown_before in self._containers.values():
            now = parts_of(shown, keeps_types=True)
            assert now is not None
            is_same = len(now.items) == len(before.items) and all(map(operator.is_, now.items, shown_before.items))
            if not (is_same and now.keys == before.keys):
                refill(original, now._replace(items=[self._originals.get(id(item), item) for item in now.items]))
                undos.append(functools.partial(refill, original, before))
        return undos
