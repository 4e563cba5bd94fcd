"""What all optimizers share: groups, state, schedules, and settings that are read anew at each step."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from parigrad import distributed
from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray, zeros, zeros_like
from parigrad.arrays.elementwise import where
from parigrad.arrays.scopes import host_effect, take_written_state
from parigrad.arrays.writes import view_of
from parigrad.core.dtypes import DType, is_float, widened
from parigrad.core.errors import ArgumentError, DeviceError, DTypeError, ShapeError, TraceError
from parigrad.core.heap import collector_paused
from parigrad.core.interrupts import Uninterrupted
from parigrad.core.modes import user_source, using_mode
from parigrad.core.shapes import Shape
from parigrad.graph.inlined import inlined_call
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.nn.state_dicts import received, snapshot
from parigrad.optim import saved_settings
from parigrad.optim.coefficients import Coefficients, coefficients_for
from parigrad.optim.groups import Defaults, ParameterGroup, as_groups, check_setting, present, store
from parigrad.optim.matching import NAMING, matched
from parigrad.optim.progress import Counts, Progress
from parigrad.optim.schedules import Schedule
from parigrad.runtime.evaluate import evaluate
from parigrad.runtime.index_checks import require_valid_indices
from parigrad.tracing.context import context, depend_on, entered
from parigrad.tracing.tracked import MISSING, Tracked, attributes_of

# A low-precision parameter's float32 value, which keeps the updates that are too small to move the parameter itself.
_MASTER = "master_weight"


class ParameterUpdate(NamedTuple):
    """One parameter's part in a step. Its arrays are float32 or wider, and if sharded only this rank's parts."""

    group: dict[str, Any]
    parameter: Array
    grad: Array
    moments: dict[str, Array]
    coefficients: Coefficients
    shape: Shape  # The whole parameter's.

    def apply(self, rule: Callable[..., Sequence[Node]], *options: Hashable) -> Array:
        """Moves the moments on, and gives the new parameter.

        `rule(*options, coefficients, parameter, grad, *moments)` takes nodes, and gives the parameter and the moments.
        """
        (table, row), parameter, moments = self.coefficients, self.parameter._value, self.moments.values()
        inputs = table, parameter, self.grad._value, *[moment._value for moment in moments]
        new = _call(_by_rule, (rule, options, row), inputs, (parameter.type,) * (1 + len(moments)))
        for moment, node in zip(moments, new[1:], strict=True):
            moment._value = node
        return Array(new[0])

    def first_coefficients(self, count: int) -> list[Array]:
        table, row = self.coefficients
        return list(map(Array, _call(_first_scalars, (row, count), (table,), (ArrayType((), table.dtype),) * count)))


def _call(
    function: Callable[..., Sequence[Node]],
    options: tuple[Hashable, ...],
    inputs: tuple[Node, ...],
    types: tuple[ArrayType, ...],
) -> Sequence[Node]:
    """As one node, unless a transform is open."""
    return inlined_call(function, options, inputs, types) if context.scope is None else function(*options, *inputs)


def _first_scalars(row: int, count: int, table: Node) -> list[Node]:
    return Coefficients(table, row).scalars()[:count]


def _by_rule(
    rule: Callable[..., Sequence[Node]], options: tuple[Hashable, ...], row: int, table: Node, *arrays: Node
) -> tuple[Node, ...]:
    return tuple(rule(*options, Coefficients(table, row).scalars(), *arrays))


class Optimizer(Tracked):
    """A setting such as `lr` is an attribute. A group in `param_groups` may override it with an entry of that name."""

    _coefficient_count: int
    lr: float | Schedule

    def __init__(self, parameters: Any, **settings: Any) -> None:
        groups = as_groups(parameters)
        self._param_groups: list[Any] = list(groups)
        self._progress = Progress()
        self._defaults = defaults = Defaults(settings)
        for name, value in settings.items():
            setattr(self, name, value)
        for group in groups:
            if unknown := set(group) - {"params", "name", *settings}:
                raise ArgumentError(
                    f"a parameter group has the unknown keys {sorted(unknown)}. Use: {', '.join(settings)}."
                )
            for name in settings:
                if name in group:
                    check_setting(name, group[name])
                # Made in a compiled function, it starts so at each call.
                store(group, name, group.get(name, MISSING), defaults)
        if not (members := self._members()):
            raise ArgumentError(
                "the optimizer was given no parameters. Pass model.parameters() of a model that has some."
            )
        for moments in self._moments(members).values():
            for moment in moments.values():
                if context.tracer is not None:  # Made in a compiled function, it starts afresh at each call.
                    moment[...] = 0
        host_effect(self._progress.restart)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (defaults := attributes_of(self).get("_defaults", ())):
            check_setting(name, value)
            store(defaults, name, value, defaults)
        super().__setattr__(name, value)

    def _host_tables(self) -> list[dict[str, Any]]:
        own = attributes_of(self)
        own["_progress"].settle()
        groups = [group.own if isinstance(group, ParameterGroup) else group for group in own["_param_groups"]]
        return [vars(own["_progress"]), own["_defaults"], *groups]

    @property
    def param_groups(self) -> list[Any]:
        """A mapping for each group, with its `params` and every setting. A plain dict may be appended."""
        groups, defaults = attributes_of(self)["_param_groups"], attributes_of(self)["_defaults"]
        groups[:] = [
            group if isinstance(group, ParameterGroup) else ParameterGroup(group, defaults) for group in groups
        ]
        return self._param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        self._param_groups = groups

    def _moment_names(self, group: dict[str, Any], parameter: Array) -> Sequence[str]:
        """The arrays of state that a parameter has."""
        return ()

    def _structure(self, group: dict[str, Any]) -> object:
        """Whatever of a group's settings decides which work a step does. A change in it needs a new trace."""
        return None

    def _coefficients(self, settings: dict[str, Any], update: int) -> Sequence[float]:
        """The numbers that `_update` needs, worked out on the host for a parameter's update number `update`, from 1."""
        raise DTypeError("Optimizer is only a base. Use AdamW, Adam or SGD.")

    def _update(self, work: ParameterUpdate) -> Array:
        """Changes the moments in place, and gives the new parameter."""
        raise DTypeError("Optimizer is only a base. Use AdamW, Adam or SGD.")

    def _update_all(self, works: dict[str, ParameterUpdate]) -> Iterator[tuple[str, Array]]:
        return ((name, self._update(work)) for name, work in works.items())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Raises an error that says how to port code from PyTorch. There are no stored gradients to clear."""
        raise DTypeError(
            "there are no stored gradients to clear, so drop this call. Write "
            "`loss, grads = pg.value_and_grad(loss_of_model)(model)`, then `optimizer.step(grads)`."
        )

    def _groups(self) -> list[dict[str, Any]]:
        """Each group's own entries. Read past `compile`, as settings are, so that a new rate needs no new trace."""
        return [present(x.own if isinstance(x, ParameterGroup) else x) for x in attributes_of(self)["_param_groups"]]

    def _setting(self, group: dict[str, Any], name: str) -> Any:
        return group[name] if name in group else present(attributes_of(self)["_defaults"])[name]

    def _settings_of(self, group: dict[str, Any]) -> dict[str, Any]:
        defaults = present(names := attributes_of(self)["_defaults"])
        return {name: group[name] if name in group else defaults[name] for name in names}

    def _members(self) -> dict[str, tuple[int, Array]]:
        """Each parameter, with the number of its group."""
        members: dict[str, tuple[int, Array]] = {}
        seen: set[int] = set()
        for number, group in enumerate(self._groups()):
            for name, parameter in group["params"].items():
                if not isinstance(parameter, Array) or not is_float(parameter.dtype):
                    raise DTypeError(f"parameter {name!r} must be a float Array. Make it one with pg.asarray.")
                if name in members or id(parameter) in seen:
                    raise ArgumentError(f"parameter {name!r} is given twice. Give each once. {NAMING}")
                members[name] = number, parameter
                seen.add(id(parameter))
        return members

    def _moments(self, members: dict[str, tuple[int, Array]]) -> dict[str, dict[str, Array]]:
        groups, moments_of = self._groups(), self._moments_of
        return {name: moments_of(name, groups[number], parameter) for name, (number, parameter) in members.items()}

    def _moments_of(self, name: str, group: dict[str, Any], parameter: Array) -> dict[str, Array]:
        """Follows a parameter that was moved or cast, and starts afresh for one that is new or has a new shape."""
        node, names, progress = parameter._value, self._moment_names(group, parameter), self._progress
        shape, dtype, device = node.shape, widened(node.dtype), node.device
        shape = distributed.shards.shard_shape(shape) if progress.is_sharded else shape
        names = names if dtype is node.dtype else (*names, _MASTER)
        moments = progress.moments.setdefault(name, {})
        for key in names:
            held = moments[key]._node if key in moments else None
            if held is None or held.shape != shape:
                with entered(None, None):  # State made during a trace must outlive it.
                    fresh = zeros(shape, dtype, device=device)
                    moments.setdefault(key, fresh)._value = fresh._value  # Traces know a moment by its identity.
                    if key != _MASTER:
                        progress.forget_updates(name)
            elif held.dtype is not dtype or held.device != device:
                with entered(None, None):
                    moments[key]._value = asarray(moments[key], dtype, device=device)._value
        return {key: moments[key] for key in names}

    def _shard(self) -> None:
        """From now on each rank keeps and updates one part of each parameter's state, and all must step together."""
        if not self._progress.is_sharded:
            for moment in self._state().values():
                moment._value = distributed.shards.local_shard(moment).copy()._value
            self._progress.is_sharded = True

    def _local_shard(self, x: Array) -> Array:
        return distributed.shards.local_shard(x) if self._progress.is_sharded else x

    def _unsharded(
        self, purpose: str, parts: dict[str, Array], works: Mapping[str, Any]
    ) -> Iterable[tuple[str, Array]]:
        """`works` has, under the same names, something with each whole's shape."""
        if not self._progress.is_sharded:
            return parts.items()
        return distributed.shards.unsharded(purpose, parts, {name: works[name].shape for name in parts})

    @property
    def step_count(self) -> int:
        if context.tracer is not None:
            raise TraceError(
                "an optimizer's step count would stay fixed in a compiled function. Read it outside and pass it in as "
                "an array, or make lr a function of the step."
            )
        self._progress.settle()
        return self._progress.counts.steps

    def _layout(self) -> list[object]:
        return [x for group in self._groups() for x in (self._structure(group), group["params"])]

    @collector_paused
    def step(self, grads: Mapping[str, Array | None]) -> None:
        """Updates the parameters in place. `grads` is keyed by their names here, or in a model that contains them."""
        members = self._members()
        if context.tracer is not None:
            reference = context.tracer.reference(self)
            depend_on(lambda: reference()._layout())
        if not isinstance(grads, Mapping):
            raise DTypeError(
                f"step needs a dict of gradients by name, not a {type(grads).__name__}. Pass what pg.grad gave."
            )
        own = matched({name: parameter for name, (_, parameter) in members.items()}, grads)
        chosen = {name: grad for name in members if (grad := own.get(name)) is not None}
        if not chosen:
            raise ArgumentError(
                f"none of the gradients {list(grads)[:3]} is named like a parameter {list(members)[:3]}. {NAMING}"
            )
        for name, grad in chosen.items():
            if not isinstance(grad, Array):
                raise DTypeError(f"the gradient of {name!r} is a {type(grad).__name__}. Convert it with pg.asarray.")
            given, wanted = grad._value, members[name][1]._value
            if given.shape != wanted.shape:
                raise ShapeError(f"the gradient of {name!r} has shape {given.shape}, not {wanted.shape}.")
            if given.device != wanted.device:
                raise DeviceError(f"the gradient of {name!r} is on {given.device}. Move it to {wanted.device}.")
        if context.tracer is None:
            require_valid_indices([grad._value for grad in chosen.values()])
            self._progress.settle()
        members = {name: members[name] for name in chosen}
        moments = self._moments(members)
        state = [array for name in chosen for array in (members[name][1], *moments[name].values())]
        progress, nodes = self._progress, [array._value for array in state]
        before = progress.counts, progress.rate
        try:
            # Counts, moments and parameters move together. The caller's line is found once, for all the nodes.
            with Uninterrupted(), using_mode("holds_backlog", True), using_mode("source", user_source()):
                tables = coefficients_for(self, members)
                works, groups, masters, local_shard = {}, self._groups(), {}, self._local_shard
                for name, grad in chosen.items():
                    number, parameter = members[name]
                    masters[name] = moments[name].pop(_MASTER, None)
                    wide = _wide_value(local_shard(parameter), masters[name])
                    part = _as_dtype(local_shard(grad), wide.dtype)
                    works[name] = ParameterUpdate(groups[number], wide, part, moments[name], tables[name], grad.shape)
                updated = {}
                for name, wide in self._update_all(works):
                    updated[name] = _as_dtype(wide, members[name][1].dtype)
                    if (master := masters[name]) is not None:
                        master._value = wide._value
                for name, whole in self._unsharded("parameters", updated, works):
                    members[name][1]._value = whole._value
            if context.tracer is None:
                evaluate([array._value for array in (*state, *take_written_state())], "leave")
        except MemoryError:  # Left as they are, the parameters could never be read again.
            progress.counts, progress.rate = before
            for array, node in zip(state, nodes, strict=True):
                array._value = node
            raise

    def _held(self) -> list[Array]:
        return [*super()._held(), *(parameter for _, parameter in self._members().values())]

    def _state(self) -> dict[str, Array]:
        return {
            f"{name}.{key}": array for name, moments in self._progress.moments.items() for key, array in moments.items()
        }

    def _owners(self) -> dict[str, Array]:
        """For each moment, its parameter."""
        members = self._members()
        return {
            f"{name}.{key}": members[name][1] for name, moments in self._moments(members).items() for key in moments
        }

    def state_dict(self) -> dict[str, Array]:
        """A snapshot of the moments, step counts and settings, as arrays that `pg.save` takes.

        If a `Trainer` has sharded the state, every rank must call this, and gets the whole on the cpu.
        """
        progress, counts = self._progress, {"step": self.step_count}
        owners = self._owners()  # It makes the moments that a changed setting needs, which loading will ask for.
        counts |= {f"{name}.step": progress.counts.updates_of(name) for name in progress.moments}
        arrays = snapshot(self._state())
        if progress.is_sharded:
            wholes = self._unsharded("the optimizer's state", {name: arrays[name] for name in owners}, owners)
            arrays = {name: view_of(asarray(x.numpy(), device="cpu"), owners[name]) for name, x in wholes}
        arrays["settings"] = saved_settings.saved(attributes_of(self)["_defaults"], self._groups())
        return arrays | {name: asarray(count, device="cpu") for name, count in counts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An error changes nothing. State for parameters that this optimizer lacks, such as frozen ones, is ignored.

        The saved settings replace this optimizer's. It keeps a schedule, unless the saved run had replaced its own.
        """
        state = received(state)
        defaults, groups = attributes_of(self)["_defaults"], self._groups()
        restored = saved_settings.restored(state["settings"], defaults, groups) if "settings" in state else None
        members = self._members()
        wanted: dict[str, Array] = {}
        for name, (number, parameter) in members.items():
            # Settings such as momentum decide which moments there are.
            settings = restored[0][0] | restored[0][number + 1] if restored else groups[number]
            wanted |= {f"{name}.{key}": parameter for key in self._moment_names(settings, parameter)}
        if missing := [name for name in ("step", *wanted, *(f"{name}.step" for name in members)) if name not in state]:
            raise ArgumentError(
                f"load_state_dict: missing {missing[:5]}. Load the state of the same kind of optimizer and model."
            )
        wanted |= {f"{name}.{_MASTER}": x for name, (_, x) in members.items() if widened(x.dtype) is not x.dtype}
        loaded = {name: self._loaded(name, state[name], x) for name, x in wanted.items() if name in state}
        steps = int(state["step"])
        counts = Counts(steps, {name: steps - int(state[f"{name}.step"]) for name in members})
        if restored:
            self._take_settings(*restored)
        for name, moments in self._moments(members).items():
            for key, moment in moments.items():
                values = loaded.get(f"{name}.{key}")  # Without a master weight, the parameter itself counts.
                moment._value = (zeros_like(moment) if values is None else values)._value
        self._progress.counts, self._progress.unsure = counts, []

    def _loaded(self, name: str, values: Any, parameter: Array) -> Array:
        is_sharded = self._progress.is_sharded
        whole = asarray(values, widened(parameter.dtype), device="cpu" if is_sharded else parameter.device)
        if whole.shape != parameter.shape:
            raise ShapeError(
                f"load_state_dict: {name} has shape {whole.shape}, not {parameter.shape}. Use the same model."
            )
        # By way of NumPy, since a lazy part would keep the whole alive.
        return (
            asarray(distributed.shards.local_shard_values(whole.numpy()), device=parameter.device)
            if is_sharded
            else whole
        )

    def _take_settings(self, tables: list[dict[str, Any]], replaced_schedule: bool) -> None:
        defaults = attributes_of(self)["_defaults"]
        for name, value in tables[0].items():
            setattr(self, name, value)
        for group, table in zip(self._groups(), tables[1:], strict=True):
            for name in defaults:
                store(group, name, table.get(name, MISSING), defaults)
        defaults.replaced_schedule = replaced_schedule


def _as_dtype(x: Array, dtype: DType) -> Array:
    """Unlike `astype`, it makes no new array where it can do without."""
    return x if (node := x._value).dtype is dtype else Array(node.astype(dtype))


def _wide_value(parameter: Array, master: Array | None) -> Array:
    """The master weight counts only where it rounds to the parameter, so whatever else wrote to the parameter wins."""
    wide = _as_dtype(parameter, widened(parameter.dtype))
    return wide if master is None else where(master.astype(parameter.dtype) == parameter, master, wide)
