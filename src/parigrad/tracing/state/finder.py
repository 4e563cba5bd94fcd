"""Finds the Python state that a function reads, as it runs.

A function's bytecode gives the paths that it may follow from its globals, its closure and `self`. They are followed
just before it first runs. Whatever a path ends at may be used in any way, so everything in it counts too.
"""

import abc
import functools
import importlib.util
import io
import operator
import sys
import types
import typing
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from parigrad.arrays.array import Array
from parigrad.core.classes import instance_dict
from parigrad.core.trees import Stateful
from parigrad.tracing.context import entered
from parigrad.tracing.state.call_hook import CallHook
from parigrad.tracing.state.contents import fields_of, places_in
from parigrad.tracing.state.hidden import HiddenState, generator_in
from parigrad.tracing.state.paths import Accessor, AccessPath, paths_in, steps_from
from parigrad.tracing.state.reads import MAX_BYTES, MAX_READS, Read, Reads, TooMuchState
from parigrad.tracing.state.values import (
    is_constant,
    is_foreign_array,
    is_native_function,
    is_opaque,
    is_users_file,
    is_users_function,
    is_users_module,
    receiver_of,
)
from parigrad.tracing.tracked import MISSING, Tracked, attributes_of

PROBES = "probes"  # The key of their root.


class StateFinder:
    """Without `follows_code`, it hears only of modules' and optimizers' attributes, and of probes.

    Once it has ended, it notes nothing more. A second trace of the same call can then be held to the same reads.
    """

    def __init__(self, follows_code: bool) -> None:
        self.reads, self._calls = Reads(self._meet), CallHook()
        self.hidden = HiddenState(self.reads, self._calls, self._doubt)
        self.doubt: str | None = None  # Why the reads may not be all that the function depends on.
        self.is_complete = True  # Whether they cover all that it may have changed, iterators aside.
        self._follows_code = follows_code
        self._pending: deque[Callable[[], object]] = deque()
        self._is_busy = self._has_ended = False

    @classmethod
    def idle(cls, reason: str) -> "StateFinder":
        """For a trace that is not worth watching."""
        finder = cls(follows_code=False)
        finder.doubt, finder.is_complete, finder._has_ended = reason, False, True
        return finder

    def begin(self, call: list[Any], args: Sequence[Any], classes: Sequence[type]) -> None:
        """`call` is the function and the leaves of its arguments, and `classes` are those of their containers."""
        if self._follows_code:
            self._do(lambda: self._begin(call, args, classes))

    def attribute(self, owner: Tracked, name: str, reader: types.FrameType | None = None) -> None:
        if self._has_ended:
            return
        root = self.reads.roots.get(id(owner)) or self._attributes(owner)
        if (read := root.children.get(name)) is None or not read.is_whole:
            self._do(lambda: self._attribute(root, name, reader))

    def _attribute(self, root: Read, name: str, reader: types.FrameType | None) -> None:
        read = self.reads.entry(root, name, f".{name}")
        if name not in root.value and not name.startswith("_") and self._follows_code:
            self._inherited(type(root.owner), name)
        if isinstance(read.value, Array | Tracked) or is_constant(read.value):
            root.children[name].is_whole = True
        elif self._follows_code and reader is not None and is_users_file(reader.f_code.co_filename):
            for steps in steps_from(reader.f_code, reader.f_lasti, name):
                self._follow(read, steps)
        else:
            self._whole(read)

    def _inherited(self, kind: type, name: str) -> None:
        """From one of our classes, which a program may patch. The user's own are read whole."""
        if (base := next((base for base in kind.__mro__ if name in vars(base)), None)) is not None:
            root = self.reads.root(id(base), base.__name__, vars(base))
            self._whole(self.reads.child(root, name, f".{name}", operator.itemgetter(name)))

    def listing(self, owner: Tracked, names_in: Callable[[dict[str, Any]], list[str]]) -> None:
        if not self._has_ended and names_in not in (root := self._attributes(owner)).children:
            self._do(lambda: self.reads.constants(root, names_in, names_in))

    def probe(self, probe: Callable[[], object]) -> None:
        root = self.reads.root(PROBES, "an optimizer's setting", None)
        self._do(lambda: self._whole(self.reads.child(root, len(root.children), "", lambda _: probe())))

    def end(self) -> None:
        self._has_ended = True
        if not self._calls.stop():
            self._doubt("a debugger or a profiler took over Python's hook while it ran")

    def _doubt(self, reason: str) -> None:
        self.doubt = self.doubt or reason

    def _do(self, work: Callable[[], object]) -> None:
        """A queue in place of recursion, since objects may be nested to any depth."""
        if self._has_ended:
            return
        self._pending.append(work)
        if self._is_busy:
            return
        self._is_busy = True
        try:
            with entered(None, None):
                while self._pending and self.is_complete:
                    self._pending.popleft()()
        except Exception as error:  # An object of the user's may do anything when it is looked into.
            self.is_complete = False
            self._doubt(
                f"it reaches over {MAX_READS:,} Python values, or over {MAX_BYTES >> 20} MiB of other libraries' arrays"
                if isinstance(error, TooMuchState)
                else f"some of its state cannot be inspected ({error!r})"
            )
        finally:
            self._is_busy = False
            self._pending.clear()

    def _begin(self, call: list[Any], args: Sequence[Any], classes: Sequence[type]) -> None:
        self.hidden.note_global_generators()
        root, function = self.reads.root("call", "", call, lambda call: call), call[0]
        code = function.__code__ if is_users_function(function) else None
        if code is not None:
            self._calls.start(code)  # It is sure to run, so a function that calls no other of the user's needs no hook.
        self._whole(self.reads.child(root, 0, "the function", operator.itemgetter(0)))
        names = code.co_varnames[: code.co_argcount] if code else ()
        parameters = {id(arg): name for name, arg in zip(names, args, strict=False)}
        for number, leaf in enumerate(call):
            if number and not isinstance(leaf, Array):
                name, put = parameters.pop(id(leaf), None), functools.partial(call.__setitem__, number)
                read = self.reads.child(root, number, name or "an argument", operator.itemgetter(number), put)
                self._as_parameter(read, code, name)
        for kind in classes:
            self._class(kind)

    def _attributes(self, owner: Tracked) -> Read:
        if (root := self.reads.roots.get(id(owner))) is None:
            get = functools.partial(_attributes_of_referent, weakref.ref(owner))
            root = self.reads.root(id(owner), type(owner).__name__, attributes_of(owner), get)
            root.owner = owner
            self._do(lambda: self._class(type(owner)))
        return root

    def _meet(self, read: Read) -> None:
        """Which of an object's methods run is not known yet, so each waits with what it would read of `self`."""
        if not self._follows_code:
            return
        self.hidden.meet(read)
        if not is_foreign_array(kind := type(read.value)):
            for method in self._class(kind):
                self._as_receiver(read, method)

    def _class(self, kind: type) -> list[types.FunctionType]:
        """Reads all that the user's code put in a class and its bases. Gives the methods."""
        methods = []
        for base in kind.__mro__ if self._follows_code else ():
            if is_users_module(base.__module__):
                members = {name: x for name, x in vars(base).items() if _is_member(name, x)}
                methods += [method for member in members.values() for method in _methods_in(member)]
                if id(base) not in self.reads.roots:
                    self.reads.child(root := self.reads.root(id(base), base.__name__, vars(base)), len, "", len)
                    for name in members:
                        put = functools.partial(setattr, base, name)
                        self._whole(self.reads.child(root, name, f".{name}", operator.itemgetter(name), put))
        return methods

    def _before_first(self, code: types.CodeType, work: Callable[[], object]) -> None:
        if self._follows_code:
            self._calls.before_first(code, lambda: self._do(work))

    def _as_receiver(self, read: Read, method: types.FunctionType) -> None:
        if not isinstance(read.value, Tracked):
            code = method.__code__
            name = code.co_varnames[0] if code.co_argcount else None
            self._before_first(code, lambda: self._as_parameter(read, code, name))

    def _as_parameter(self, read: Read, code: types.CodeType | None, name: str | None) -> None:
        if code is None or name is None:
            self._whole(read)
            return
        for path in paths_in(code):
            if path[:2] == ("local", name):
                self._follow(read, path.steps)
            elif path[:2] == ("global", "vars") or (path[:2] == ("global", "super") and _has_other_bases(read.value)):
                self._whole(read)

    def _enter(self, read: Read) -> None:
        """The function is about to run."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(read.value, name):
                self._whole(self.reads.child(read, name, f".{name}", operator.attrgetter(name)))
        for path in paths_in(read.value.__code__):
            if (start := self._variable(read, path)) is not None:
                self._follow(start, path.steps)

    def _variable(self, read: Read, path: AccessPath) -> Read | None:
        function, name = read.value, path.name
        if path.scope == "import":
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            return self.reads.entry(self.reads.root("modules", "", sys.modules), name, name)
        if path.scope == "global":
            if name not in function.__globals__:
                self.hidden.note_use(name, function.__builtins__.get(name))
            return self.reads.entry(self.reads.root(id(function.__globals__), "", function.__globals__), name, name)
        if name not in function.__code__.co_freevars:
            return None
        number = function.__code__.co_freevars.index(name)
        put = functools.partial(_fill_cell, function.__closure__[number])
        return self.reads.child(read, name, name, functools.partial(_in_cell, number), put)

    def _follow(self, read: Read, steps: Sequence[Accessor]) -> None:
        for is_attribute, key in steps:
            value, kind = read.value, type(read.value)
            if not is_attribute and kind is dict:
                read = self.reads.entry(read, key, f"[{key!r}]")
            elif not is_attribute and kind in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
                read = self.reads.item(read, key)
            elif is_attribute and _has_plain_attribute(value, key):
                read = self.reads.entry(fields_of(self.reads, read), key, f".{key}")
            else:
                if is_attribute and is_foreign_array(kind) and is_users_module(kind.__module__):
                    self.hidden.note_use(f"{read.name}.{key}", getattr(kind, key, None))
                break
        if is_users_function(read.value):  # It may be given an attribute.
            self._whole(fields_of(self.reads, read))
        self.hidden.note_use(read.name, read.value)
        self._whole(read)

    def _whole(self, read: Read) -> None:
        if not (read.is_whole or isinstance(read.value, Array) or is_constant(read.value)):
            read.is_whole = True
            self._pending.append(lambda: self._look_into(read))

    def _look_into(self, read: Read) -> None:
        value, kind = read.value, type(read.value)
        if issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            for name in list(vars(value)) if is_users_module(value.__name__) else ():
                if not name.startswith("__"):
                    self._whole(self.reads.entry(fields_of(self.reads, read), name, f".{name}"))
        elif kind is types.FunctionType:
            if is_users_function(value):
                self._before_first(value.__code__, lambda: self._enter(read))
            if vars(value):
                self._whole(fields_of(self.reads, read))
        elif kind is types.MethodType or is_native_function(value):
            self._look_into_method(read)
        elif issubclass(kind, Stateful):  # What it holds, it reports itself.
            if not issubclass(kind, Tracked) and "__wrapped__" in (instance_dict(value) or ()):
                self._follow(read, [Accessor(True, "__wrapped__")])
        elif value is sys.modules:
            self._doubt("it looks into sys.modules, through which it may read any variable")
        elif _is_hidden_iterator(value):
            self._doubt(f"it may advance the iterator {read.name}")
        elif not is_opaque(kind) and generator_in(value) is None:
            for place in places_in(self.reads, read):
                self._whole(place)

    def _look_into_method(self, read: Read) -> None:
        if receiver_of(read.value) is None:
            return
        receiver = self.reads.child(read, "__self__", "", operator.attrgetter("__self__"))
        if isinstance(read.value, types.MethodType):
            self._whole(function := self.reads.child(read, "__func__", "", operator.attrgetter("__func__")))
            if is_users_function(function.value) and not isinstance(receiver.value, type):
                self._as_receiver(receiver, function.value)
                return
        self._whole(receiver)


def _attributes_of_referent(reference: Callable[[], Any], call: object) -> dict[str, Any]:
    return attributes_of(reference())


def _in_cell(number: int, function: Any) -> Any:
    try:
        return function.__closure__[number].cell_contents
    except ValueError:
        return MISSING


def _fill_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _is_member(name: str, value: Any) -> bool:
    """Leaves out the records that Python and its library keep in a class."""
    is_record = name == "_abc_impl" or (name[0] == name[-1] == "_" and (isinstance(value, type) or not callable(value)))
    return not (is_record or isinstance(value, types.MemberDescriptorType))


def _methods_in(member: Any) -> list[types.FunctionType]:
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset, member.fdel) if is_users_function(function)]  # type: ignore[misc]
    function = member.func if isinstance(member, functools.cached_property) else member
    while not is_users_function(function) and "__wrapped__" in (own := instance_dict(function) or {}):
        function = own["__wrapped__"]  # A decorator of ours or Python's, which only passes the instance on.
    return [function] if is_users_function(function) else []  # type: ignore[list-item]


def _has_plain_attribute(value: Any, name: str) -> bool:
    """Whether it is a field, or else comes from the class by no code but the user's, which is followed too."""
    kind = type(value)
    if issubclass(kind, type | Tracked) or (fields := instance_dict(value)) is None or is_foreign_array(kind):
        return False
    if issubclass(kind, types.ModuleType):
        if value.__name__.partition(".")[0] == "parigrad":
            return hasattr(value, name)  # It imports a lazy name now, or its arrival would look like a change of state.
        return name in fields or not is_users_module(value.__name__)
    if (base := next((base for base in kind.__mro__ if name in vars(base)), None)) is None:
        return name in fields or not hasattr(kind, "__getattr__") or is_users_function(kind.__getattr__)
    member = vars(base)[name]
    ignores_instance = isinstance(member, staticmethod | classmethod) or not hasattr(type(member), "__get__")
    return is_users_module(base.__module__) and (ignores_instance or bool(_methods_in(member)))


def _has_other_bases(value: Any) -> bool:
    """Whether `super()` may lead to code that is not followed."""
    plain = object, abc.ABC, typing.Generic
    return not all(base in plain or is_users_module(base.__module__) for base in type(value).__mro__)


def _is_hidden_iterator(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return hasattr(type(value), "__next__") and not is_users_function(type(value).__next__)
