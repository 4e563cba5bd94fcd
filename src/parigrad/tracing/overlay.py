"""What a traced function sees in place of the arrays and the modules' attributes from outside it.

Reading an outside array gives a placeholder, and writes are kept aside. Only the tracing thread sees either.
"""

import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.devices import Device
from parigrad.core.shapes import Shape
from parigrad.core.sizes import Size, Values, at
from parigrad.core.symbols import Symbol, later
from parigrad.core.trees import Stateful, flatten
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.ops.sources import placeholder
from parigrad.tracing.state.finder import StateFinder
from parigrad.tracing.tracked import MISSING, Tracked, assign, attributes_of

T = TypeVar("T")
_HOLDERS = Array, Stateful
_PLAIN = frozenset([type(None), bool, int, float, str, frozenset])


@dataclass(eq=False)
class LiftedArray:
    """An outside array that became an input of the graph: an argument, state that the function reached, or both."""

    array: Array
    placeholder: Node
    node: Node  # What the function sees in it by now.
    arguments: list[int] = field(default_factory=list)  # Its places among the call's leaves.
    was_used: bool = False  # Since it was last written.

    @property
    def is_written(self) -> bool:
        return self.node is not self.placeholder


class HostInput(NamedTuple):
    """A step on the host before each call. If it has a node, it gives that node's values."""

    produce: Callable[[], Any]
    node: Node | None


@dataclass(eq=False)
class NewArray:
    """A new array at each call."""

    node: Node


class SymbolicNumber(NamedTuple):
    """A Python number that each call works out anew."""

    get: Callable[[], Any]


class FlatTree(NamedTuple):
    """A pytree as it was at one moment. A leaf is a `NewArray`, a `SymbolicNumber`, a `LiftedArray`, or itself."""

    leaves: list[Any]
    structure: Hashable


def _holder_names(attributes: dict[str, Any]) -> list[str]:
    """Of the attributes with arrays or modules in them."""
    return [
        name
        for name, value in attributes.items()
        if (kind := type(value)) not in _PLAIN
        and (issubclass(kind, _HOLDERS) or any(issubclass(type(leaf), _HOLDERS) for leaf in flatten(value)[0]))
    ]


class Overlay:
    """It is the thread's `Tracer` while the function runs. Whatever the function made itself is left as it is."""

    def __init__(self, finder: StateFinder) -> None:
        self.finder = finder
        self.lifted: dict[int, LiftedArray] = {}
        self.host_inputs: list[HostInput] = []
        self.effects: list[tuple[Callable[[Any], object], FlatTree]] = []
        self.shapes: dict[int, Shape] = {}  # Of the arrays that are shown with run-time sizes, by their identities.
        self.sizes: Callable[[], Values] = tuple  # Gives those sizes' variables in each call.
        self._made: dict[int, weakref.ref[Any]] = {}  # A `WeakValueDictionary` would run Python code for each array.
        self._assigned: dict[int, tuple[Tracked, dict[str, Any]]] = {}
        self._referred: list[Tracked] = []  # They last until this call has run, even if the function drops them.

    def adopt(self, made: Any) -> None:
        self._made.pop(key := id(made), None)  # A dead one's place in the order.
        self._made[key] = weakref.ref(made)

    def made(self, kind: type[T]) -> list[T]:
        """The objects of this class that the function made and that still live, oldest first."""
        return [x for reference in self._made.values() if issubclass(type(x := reference()), kind)]  # type: ignore[misc]

    def _has_made(self, value: Any) -> bool:
        return (reference := self._made.get(id(value))) is not None and reference() is value

    def _lift(self, array: Array) -> LiftedArray:
        if (lifted := self.lifted.get(id(array))) is None:
            real = array._node
            node = placeholder(ArrayType(self.shapes.get(id(array), real.shape), real.dtype), real.device)
            lifted = self.lifted[id(array)] = LiftedArray(array, node, node)
        return lifted

    def read(self, array: Array) -> Node:
        if self._has_made(array):
            return array._node
        (lifted := self._lift(array)).was_used = True
        return lifted.node

    def write(self, array: Array, node: Node) -> None:
        if self._has_made(array):
            array._node = node
        else:
            lifted = self._lift(array)
            lifted.node, lifted.was_used = node, False

    def _flattened(self, tree: Any, new: dict[int, NewArray] | None = None) -> FlatTree:
        """With `new`, arrays keep their identities: an outside one stays itself, and one met twice is one."""
        leaves, structure = flatten(tree, keeps_types=True)
        for number, leaf in enumerate(leaves):
            if type(leaf) is Symbol or type(leaf) is Size:
                leaves[number] = SymbolicNumber(self.at_each_call(leaf))
            elif isinstance(leaf, Array):
                if new is None:
                    leaves[number] = NewArray(leaf._value)
                elif self._has_made(leaf):
                    leaves[number] = new.setdefault(id(leaf), NewArray(leaf._node))
                else:
                    leaves[number] = self._lift(leaf)
        return FlatTree(leaves, structure)

    def owners(self) -> list[Tracked]:
        """The modules and optimizers from outside that the function used."""
        return [root.owner for root in self.finder.reads.roots.values() if root.owner is not None]

    def reference(self, owner: Tracked) -> Callable[[], Any]:
        self._referred.append(owner)
        return (lambda: owner) if self._has_made(owner) else weakref.ref(owner)

    def _list(self, owner: Tracked, names_in: Callable[[dict[str, Any]], list[str]]) -> dict[str, Any]:
        self.finder.listing(owner, names_in)
        present = dict(attributes_of(owner))
        if assigned := self.assigned_to(owner):
            present = {name: value for name, value in (present | assigned).items() if value is not MISSING}
        return {name: self.get_attribute(owner, name) for name in names_in(present)}

    def get_holders(self, owner: Tracked) -> dict[str, Any]:
        return dict(attributes_of(owner)) if self._has_made(owner) else self._list(owner, _holder_names)

    def get_attribute(self, owner: Tracked, name: str) -> Any:
        if self._has_made(owner):
            return object.__getattribute__(owner, name)
        assigned = self.assigned_to(owner) if self._assigned else {}
        if name == "__dict__":
            listed = self._list(owner, list)
            return listed if assigned else attributes_of(owner)  # A write to the real one is found as any other is.
        if name not in assigned:
            self.finder.attribute(owner, name, sys._getframe(2))
            return object.__getattribute__(owner, name)
        if assigned[name] is MISSING:
            raise AttributeError(name)
        return assigned[name]

    def set_attribute(self, owner: Tracked, name: str, value: Any) -> None:
        if self._has_made(owner):
            assign(owner, name, value)
        elif isinstance(value, Array) and attributes_of(owner).get(name) is value:
            self.finder.attribute(owner, name)
            self.assigned_to(owner).pop(name, None)  # `self.x += 1` ends by assigning the array that is already there.
        else:
            self._assigned.setdefault(id(owner), (owner, {}))[1][name] = value

    def assigned_to(self, owner: Tracked) -> dict[str, Any]:
        return self._assigned[id(owner)][1] if id(owner) in self._assigned else {}

    def depend_on(self, probe: Callable[[], object]) -> None:
        self.finder.probe(probe)

    def host_input(self, produce: Callable[[], np.ndarray], array_type: ArrayType, device: Device) -> Node:
        self.host_inputs.append(HostInput(produce, node := placeholder(array_type, device)))
        return node

    def at_each_call(self, value: Any) -> Callable[[], Any]:
        sizes = self.sizes
        return (lambda: at(value, sizes())) if type(value) is Size else later(value)

    def before_each_call(self, effect: Callable[[], object]) -> None:
        self.host_inputs.append(HostInput(effect, None))

    def after_each_call(self, effect: Callable[[Any], object], tree: Any) -> None:
        self.effects.append((effect, self._flattened(tree)))
