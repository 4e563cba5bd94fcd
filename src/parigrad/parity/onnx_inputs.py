"""Seeded inputs for an ONNX model. A file says only their dtypes and shapes, so their uses and names tell the rest."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parigrad.arrays.array import Array
from parigrad.core.dtypes import DType, bool_, is_float, limits, uint8
from parigrad.core.errors import ArgumentError, DTypeError
from parigrad.core.shapes import Shape
from parigrad.frontends.onnx.module import OnnxInput, OnnxModule
from parigrad.frontends.onnx.program import OnnxProgram

_BATCH, _LENGTH, _SIDE = 2, 16, 64  # Most networks for images halve a side five times.
_SIZES_BY_WORD = {"batch": _BATCH, "channel": 3, "height": _SIDE, "width": _SIDE, "samples": 4096}
_MAX_ELEMENTS = 1 << 31
# The ops whose result holds only values of their first input.
_MOVES = frozenset({
    "Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip


class SampleInput(NamedTuple):
    values: np.ndarray
    origin: str  # In words.


def sample_inputs(
    model: OnnxModule, given: Mapping[str, Any], sizes: Mapping[str, int], seed: int
) -> tuple[dict[str, SampleInput], dict[str, int]]:
    """Those that are `given`, and a drawn one for each other that the model requires. It also gives the named sizes."""
    definition, inputs = model._definition, {}
    for name, array in given.items():
        if name not in definition.inputs:
            raise ArgumentError(f"the model has no input {name!r}. It takes {', '.join(definition.required)}.")
        if not isinstance(array, Array):
            raise DTypeError(f"the input {name!r} is quantized. Store it as a plain array.")
        inputs[name] = SampleInput(definition.inputs[name].checked(array).numpy(), "from the file")
    missing = [definition.inputs[name] for name in definition.required if name not in given]
    if untyped := [x.name for x in missing if x.dtype is None or x.shape is None]:
        raise ArgumentError(f"the model does not say the dtype and shape of {untyped[0]!r}. Give it with --inputs.")
    sizes = _all_sizes([(definition.inputs[name], x.values.shape) for name, x in inputs.items()], missing, sizes)
    shapes = {name: x.values.shape for name, x in inputs.items()}
    shapes |= {x.name: tuple(n if isinstance(n, int) else sizes[n] for n in _extents(x)) for x in missing}
    rows: dict[str, int] = {}
    _find_tables(definition.program, model._stored(), dict(shapes), {name: name for name in shapes}, rows)
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    for number, x in enumerate(missing):
        if math.prod(shape := shapes[x.name]) > _MAX_ELEMENTS:
            raise ArgumentError(f"the input {x.name!r} would have the huge shape {shape}. Set smaller sizes.")
        generator = np.random.default_rng([seed, number])
        assert x.dtype is not None
        if is_float(x.dtype) or x.dtype is bool_ or "mask" in x.name.lower():
            values, origin = _measures(x, shape, generator)
        else:
            values, origin = _integers(x.name.lower(), x.dtype, shape, rows.get(x.name), length, generator)
        inputs[x.name] = SampleInput(np.asarray(values).astype(x.dtype), origin)
    return {name: inputs[name] for name in definition.inputs if name in inputs}, sizes


def _extents(x: OnnxInput) -> list[int | str]:
    """A size that has no name is called after its input and axis."""
    return [f"{x.name}:{axis}" if n == "?" else n for axis, n in enumerate(x.shape or ())]


def _all_sizes(
    given: Sequence[tuple[OnnxInput, Shape]], missing: Sequence[OnnxInput], chosen: Mapping[str, int]
) -> dict[str, int]:
    sizes = {n: m for x, shape in given for n, m in zip(_extents(x), shape, strict=False) if isinstance(n, str)}
    defaults: dict[str, int] = {}
    for x in missing:
        for axis, name in enumerate(extents := _extents(x)):
            if isinstance(name, str):
                defaults.setdefault(name, _default_size(name, axis, extents))
    for name, value in chosen.items():
        if name not in (known := sizes | defaults):
            cure = f"Use one of: {', '.join(known)}." if known else "All its sizes are fixed."
            raise ArgumentError(f"the model has no size {name!r}. {cure}")
        if sizes.setdefault(name, value) != value:
            raise ArgumentError(f"the size {name!r} is {sizes[name]} in the given inputs, not {value}. Leave it out.")
    plain = defaults | sizes
    return {name: value if name in sizes else _derived(name, plain) for name, value in plain.items()}


def _default_size(name: str, axis: int, extents: Sequence[int | str]) -> int:
    for word, size in _SIZES_BY_WORD.items():
        if word in name.lower():
            return size
    if axis == 0 and len(extents) > 1 and not re.search("seq|len|time", name.lower()):
        return _BATCH
    return _SIDE if len(extents) == 4 and {1, 3} & {extents[1], extents[3]} else _LENGTH


def _derived(name: str, sizes: Mapping[str, int]) -> int:
    """Exporters name a size by its formula, such as `past + 1`, and a decoder's mask covers old and new tokens."""
    formula = f"past_{name[6:]} + {name[6:]}" if name.startswith("total_") else name
    terms = [[factor.strip() for factor in term.split("*")] for term in formula.split("+")]
    if not all(factor in sizes or (factor.isdecimal() and len(factor) < 10) for term in terms for factor in term):
        return sizes[name]
    return sum(math.prod(sizes[factor] if factor in sizes else int(factor) for factor in term) for term in terms)


def _find_tables(
    program: OnnxProgram,
    stored: Sequence[Array],
    shapes: dict[str, Shape],
    origins: dict[str, str],
    rows: dict[str, int],
) -> None:
    """Gives `rows`, for each input that is an index, the least extent that it indexes, or 1 if that is not known.

    `origins` has the input behind each value that only rearranges one.
    """
    shapes |= {name: x.shape for name, x in program.constants.items()}
    shapes |= {name: stored[n].shape for name, n in program.stored.items()}
    for step in program.steps:
        if isinstance(body := step.action, OnnxProgram):
            pairs = list(zip(body.inputs, step.inputs, strict=True))
            inner = {x: origins[y] for x, y in pairs if y in origins}
            _find_tables(body, stored, {x: shapes[y] for x, y in pairs if y in shapes}, inner, rows)
            continue
        for graph in step.graphs.values():
            _find_tables(graph, stored, dict(shapes), dict(origins), rows)
        first, second, *_ = *step.inputs, "", ""
        if body.name in ("Gather", "GatherElements") and second in origins:
            shape, axis = shapes.get(first, ()), step.attributes.get("axis", 0)
            extent = shape[axis] if -len(shape) <= axis < len(shape) else 1
            rows[origins[second]] = min(rows.get(origins[second], extent), extent)
        if body.name in _MOVES and first in origins:
            origins[step.outputs[0]] = origins[first]
        if body.name in ("Cast", "DequantizeLinear", "Identity") and first in shapes:
            shapes[step.outputs[0]] = shapes[first]


def _measures(x: OnnxInput, shape: Shape, generator: np.random.Generator) -> tuple[Any, str]:
    """Floats, flags and masks."""
    name = x.name.lower()
    if "mask" in name and shape and 0 not in shape:
        mask = np.ones(shape)
        if len(shape) > 1:
            mask[1:, ..., shape[-1] - shape[-1] // 4 :] = 0
        return mask, "ones" if mask.all() else "ones, with padding at the end of all rows but the first"
    if x.dtype is bool_:
        return (generator.random(shape) < 0.5, "random") if math.prod(shape) > 1 else (np.ones(shape), "true")
    if re.search("scale|speed|temperature", name) and len(shape) <= 1:
        return generator.uniform(0.5, 1, shape), "uniform from 0.5 to 1"
    return generator.standard_normal(shape), "normal"


def _integers(
    name: str, dtype: DType, shape: Shape, rows: int | None, length: int, generator: np.random.Generator
) -> tuple[Any, str]:
    most = int(limits(dtype)[1])
    if "position" in name and shape and rows != 1:
        return np.broadcast_to(np.arange(shape[-1]) % min(rows or most, most), shape), "counting from 0"
    if rows is None and len(shape) <= 1:
        value = min(length, most) if re.search(r"length|lens?($|_)", name) else 1
        return np.full(shape, value), f"all {value}"
    top = min(rows - 1, most) if rows else most if dtype is uint8 else 1
    return generator.integers(0, top + 1, shape), f"uniform from 0 to {top}"
