"""The numbers that a step needs, worked out on the host before each one and sent as one small table.

A GPU is given a step before the last has ended, so the host cannot know yet whether that one met a bad index and was
not taken. The table then has the numbers for either case, and the device picks.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.arrays.creation import zeros
from parigrad.arrays.elementwise import where
from parigrad.arrays.scopes import host_effect, host_input
from parigrad.core.devices import CPU, Device
from parigrad.core.dtypes import DType, float32, float64
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.optim.groups import check_setting, is_constant, plain
from parigrad.optim.progress import Counts, PendingStep, Progress, StepIfFailed
from parigrad.runtime.faults import running
from parigrad.tracing.context import Tracer, context, entered
from parigrad.tracing.tracked import MISSING

_STAMPS = 1 << 20  # A float32 holds them all exactly.

# For each open trace, by the identity of a `Progress`: whether the call before this one was taken.
_was_taken: weakref.WeakKeyDictionary[Tracer, dict[int, Node]] = weakref.WeakKeyDictionary()


class Coefficients(NamedTuple):
    """One parameter's numbers, as a row of a step's table."""

    table: Node
    row: int

    def scalars(self) -> list[Node]:
        row = self.table.slice(0, self.row, 1)
        return [row.slice(1, column, 1).reshape(()) for column in range(row.shape[1])]


class _CoefficientRows:
    """One step's numbers, for each parameter. It refers to the optimizer weakly, since traces keep it."""

    def __init__(self, optimizer: Any, groups: dict[str, int], device: Device | None) -> None:
        tracer = context.tracer
        self._is_traced = tracer is not None
        self._optimizer: Callable[[], Any] = tracer.reference(optimizer) if tracer else lambda: optimizer
        self._groups, self._device = groups, device
        self._cases: list[np.ndarray] = []
        self._sorted: tuple[object, list[tuple[int, int | None]], np.ndarray] = None, [], np.empty(0)
        self._checked: dict[str, Any] = {}  # Settings that were valid, are plain, and cannot change in place.
        self._stamps = 0, 0

    def advance(self) -> None:
        optimizer, outcome = self._optimizer(), running.outcome if self._is_traced else None
        progress: Progress = optimizer._progress
        unsure = progress.settle(outcome, self._device)
        settings = [optimizer._settings_of(group) for group in optimizer._groups()]
        schedules, rates = [values.pop("lr") for values in settings], dict[tuple[int, int], Any]()
        for values in settings:
            for name, value in values.items():
                if value is not self._checked.get(name, MISSING):
                    check_setting(name, value)
                    values[name] = plain(value)
                    if is_constant(value):
                        self._checked[name] = value

        def case(counts: Counts, known: dict[tuple[int, int], Any]) -> tuple[np.ndarray, float]:
            for values, rate in zip(settings, schedules, strict=True):
                if callable(rate):
                    key = id(rate), counts.steps
                    rate = rates[key] = known[key] if key in known else rate(counts.steps)
                check_setting("lr", rate)
                values["lr"] = float(plain(rate))
            kinds, places = self._kinds(counts.missed)
            rows = [optimizer._coefficients(settings[x], 1 if n is None else counts.steps - n + 1) for x, n in kinds]
            return np.array(rows, float64).take(places, axis=0), settings[0]["lr"]

        rows, rate = case(progress.counts, {})
        self._cases, progress.doubt = [rows], None
        if unsure:
            counts = progress.counts.without(unsure)
            other_rows, other_rate = case(counts, {key: x for step in unsure for key, x in step.rates.items()})
            self._cases.append(other_rows)
            progress.doubt = StepIfFailed(unsure[0].outcome, counts.steps + 1, other_rate)
        self._stamps = progress.stamp, progress.stamp % _STAMPS + 1
        progress.counts = progress.counts.moved(1, self._groups.keys())
        progress.rate, progress.stamp = rate, self._stamps[1]
        if outcome is not None:
            progress.unsure.append(PendingStep(outcome, self._device or CPU, self._groups.keys(), rates))

    def _kinds(self, missed: dict[str, int]) -> tuple[list[tuple[int, int | None]], np.ndarray]:
        """The distinct pairs of a group and the steps missed, which share a row, and each parameter's place there."""
        if self._sorted[0] is not missed:
            keys = list(zip(self._groups.values(), map(missed.get, self._groups), strict=True))
            places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
            self._sorted = missed, list(places), np.array([places[key] for key in keys], np.intp)
        return self._sorted[1:]

    def table(self, rows: np.ndarray, dtype: DType) -> np.ndarray:
        return self._cases[0].take(rows, 0).astype(dtype)

    def both_tables(self, rows: np.ndarray, dtype: DType) -> np.ndarray:
        """Flat, and followed by the last step's stamp and this one's."""
        tables = self._cases[0].take(rows, 0), self._cases[-1].take(rows, 0)
        return np.concatenate([*tables, self._stamps], axis=None, dtype=dtype)


def coefficients_for(optimizer: Any, members: dict[str, tuple[int, Array]]) -> dict[str, Coefficients]:
    """Counts a step, and gives each parameter's numbers. There is one host input for each device and dtype."""
    places: dict[tuple[Device, DType], list[str]] = {}
    for name, (_, parameter) in members.items():
        places.setdefault((parameter.device, float64 if parameter.dtype is float64 else float32), []).append(name)
    devices = {device for device, _ in places}
    runs_behind = context.tracer is not None and len(devices) == 1 and CPU not in devices
    rows = _CoefficientRows(
        optimizer, {name: group for name, (group, _) in members.items()}, min(devices) if runs_behind else None
    )
    host_effect(rows.advance)
    numbers = {name: number for number, name in enumerate(members)}
    coefficients: dict[str, Coefficients] = {}
    for (device, dtype), names in places.items():
        shape, picks = (len(names), optimizer._coefficient_count), np.array([numbers[name] for name in names])
        if runs_behind:
            flat = ArrayType((2 * shape[0] * shape[1] + 2,), dtype)
            both = Array(host_input(functools.partial(rows.both_tables, picks, dtype), flat, device))
            table = _picked(both, optimizer._progress).reshape(shape)
        else:
            table = Array(host_input(functools.partial(rows.table, picks, dtype), ArrayType(shape, dtype), device))
        node = table._value
        coefficients |= {name: Coefficients(node, number) for number, name in enumerate(names)}
    return coefficients


def _picked(both: Array, progress: Progress) -> Array:
    assert context.tracer is not None
    if both.device not in progress.landed:
        with entered(None, None):  # State made during a trace must outlive it.
            progress.landed[both.device] = zeros((), float32, device=both.device)
    landed, size, known = progress.landed[both.device], both.size // 2 - 1, _was_taken.setdefault(context.tracer, {})
    was_taken = Array(known.setdefault(id(progress), (landed == both[-2])._value))
    landed._value = both[-1].astype(float32)._value
    return where(was_taken, both[:size], both[size:-2])
