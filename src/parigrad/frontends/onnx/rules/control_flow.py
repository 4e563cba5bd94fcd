"""`If`, `Loop` and `Scan`. An attribute that is a graph arrives as a function from its inputs to a list of outputs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from parigrad.arrays import manipulation
from parigrad.arrays.array import Array
from parigrad.arrays.creation import arange, full, zeros
from parigrad.core.dtypes import int64
from parigrad.core.errors import ArgumentError, IndexingError, ShapeError, TraceError
from parigrad.frontends.onnx.rules.table import rule
from parigrad.frontends.onnx.values import Value, are_constants, as_array, as_scalar
from parigrad.transforms.control_flow import cond, while_loop
from parigrad.transforms.scan import scan

Body: TypeAlias = Callable[..., list[Value]]
_TRUE = np.array(True)


def _arrays(values: Sequence[Value]) -> list[Array]:
    return [as_array(value) for value in values]


def _known(value: Value) -> Any:
    """As `as_scalar`, but it raises `TraceError` where that would split a plan."""
    return as_scalar(value.numpy() if isinstance(value, Array) else value)


@rule("If", outputs=None)
def if_else(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    """A condition that can be read chooses on the host, where the branches may differ in shape."""
    try:
        holds = _known(condition)
    except TraceError:
        try:
            return cond(condition, lambda: _arrays(then_branch()), lambda: _arrays(else_branch()))
        except (TraceError, ShapeError, IndexingError, ArgumentError) as error:  # One branch may not fit these shapes.
            try:
                holds = as_scalar(condition)
            except TraceError:
                raise error from None
    return then_branch() if holds else else_branch()


def _is_true(value: Value) -> bool:
    return are_constants(value) and (value is None or bool(as_scalar(value)))


def _counted_loop(count: int, has_condition: bool, carries: Sequence[Value], body: Body) -> list[Value]:
    def step(carried: list[Array], number: Array) -> tuple[list[Array], list[Array]]:
        goes_on, *results = body(number, _TRUE, *carried)
        if has_condition and not _is_true(goes_on):
            raise TraceError("the loop may end early.")
        return _arrays(results[: len(carried)]), _arrays(results[len(carried) :])

    carried, stacked = scan(step, _arrays(carries), arange(count))
    return [*carried, *stacked]


def _guarded_loop(count: Value, condition: Value, carries: Sequence[Value], body: Body) -> list[Value]:
    def step(state: list[Array]) -> list[Array]:
        goes_on, *carried = _arrays(body(*state))
        return [state[0] + 1, state[1] if condition is None else goes_on.reshape(state[1].shape), *carried]

    def holds(state: list[Array]) -> Array:
        return state[1] if count is None else state[1] & (state[0] < as_array(count))

    # A known bound gives the loop a reverse derivative. Exporters write the largest int64 for no bound.
    bound = max(as_scalar(count), 0) if count is not None and are_constants(count) else None
    start = [full((), 0, int64), *_arrays([_TRUE if condition is None else condition, *carries])]
    return while_loop(holds, step, start, max_steps=bound if bound is not None and bound < 2**31 - 1 else None)[2:]


def _unrolled_loop(count: Value, condition: Value, carries: Sequence[Value], body: Body) -> list[Value]:
    limit, goes_on = None if count is None else as_scalar(count), _TRUE if condition is None else condition
    rounds: list[list[Array]] = []
    while (limit is None or len(rounds) < limit) and as_scalar(goes_on):
        again, *results = body(np.array(len(rounds), int64), goes_on, *carries)
        goes_on, carries = goes_on if condition is None else again, results[: len(carries)]
        rounds.append(_arrays(results[len(carries) :]))
    if not rounds:  # The body is recorded for its shapes, and never runs.
        results = body(full((), 0, int64), _TRUE, *carries)[1 + len(carries) :]
        return [*carries, *(zeros((0, *x.shape), x.dtype) for x in results)]
    return [*carries, *map(manipulation.stack, zip(*rounds, strict=True))]


@rule("Loop", outputs=None)
def loop(count: Value = None, condition: Value = None, *carries: Value, body: Body, outputs: int) -> list[Value]:
    """It is one loop on the device, unless the body changes its shapes or needs values on the host."""
    if count is None and condition is None:
        raise ArgumentError("the loop has neither a count nor a condition, so it would never end.")
    if count is not None and _is_true(condition):
        with contextlib.suppress(TraceError, ShapeError):
            if 0 < (rounds := _known(count)) < 2**31 - 1:
                return _counted_loop(rounds, condition is not None, carries, body)
    if outputs <= len(carries):
        with contextlib.suppress(TraceError, ShapeError):
            return _guarded_loop(count, condition, carries, lambda *state: body(*state)[: 1 + len(carries)])
    return _unrolled_loop(count, condition, carries, body)


@rule("Scan", outputs=None)
def scan_over(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    count = len(inputs) - num_scan_inputs

    def oriented(arrays: Sequence[Array], directions: Sequence[int]) -> list[Array]:
        return [x[::-1] if back else x for x, back in zip(arrays, directions or [0] * len(arrays), strict=True)]

    def step(carried: list[Array], slices: list[Array]) -> tuple[Any, Any]:
        results = _arrays(body(*carried, *slices))
        return results[:count], results[count:]

    axes = scan_input_axes or [0] * num_scan_inputs
    sliced = [manipulation.moveaxis(x, axis, 0) for x, axis in zip(inputs[count:], axes, strict=True)]
    carried, stacked = scan(step, list(inputs[:count]), oriented(sliced, scan_input_directions))
    placed = zip(oriented(stacked, scan_output_directions), scan_output_axes or [0] * len(stacked), strict=True)
    return [*carried, *(manipulation.moveaxis(x, 0, axis) for x, axis in placed)]
