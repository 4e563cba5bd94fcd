"""Norms."""

import math
from collections.abc import Sequence
from typing import Any

from parigrad.arrays import norms, operands
from parigrad.arrays.array import Array
from parigrad.arrays.autocast import sensitive_float
from parigrad.arrays.scopes import active
from parigrad.arrays.writes import note_write
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.modes import user_source, using_mode
from parigrad.core.shapes import as_axis
from parigrad.graph.inlined import inlined_call
from parigrad.graph.op import Node
from parigrad.ops.batch_norm import BATCH_NORM, rescaled
from parigrad.ops.elementwise import STOP_GRADIENT
from parigrad.ops.group_norm import GROUP_NORM
from parigrad.ops.norm import NORM

__all__ = [
    "add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "instance_norm", "layer_norm", "layer_norm_2d",
    "normalize", "rms_norm",
]  # fmt: skip


def _vectors(name: str, x: Node, axis: int, **given: tuple[Any, int]) -> list[Node]:
    """Arrays with one value for each place along `axis`. Each comes with the number that stands in for `None`."""
    shape, nodes = (x.shape[axis],), []
    for role, (array, neutral) in given.items():
        if isinstance(array, int | tuple):
            raise ArgumentError(f"{name} takes no shape: it normalises axis {axis}. Pass an array as {role}.")
        nodes.append(x.filled(neutral, shape) if array is None else operands.as_node(array, x.device))
        if nodes[-1].shape != shape:
            raise ShapeError(f"{name}: {role} must have shape {shape} for an input {x.shape}, not {nodes[-1].shape}.")
    return nodes


def affine_operands(name: str, x: Node, axis: int, weight: Array | None, bias: Array | None) -> list[Node]:
    return _vectors(name, x, axis, weight=(weight, 1), bias=(bias, 0))


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float, center: bool) -> Array:
    node = operands.as_float(x)
    as_axis(-1, node.ndim)
    return Array(NORM.all(node, *affine_operands(name, node, -1, weight, bias), eps=float(eps), center=center)[0])


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("layer_norm", x, weight, bias, eps, center=True)


def rms_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("rms_norm", x, weight, bias, eps, center=False)


def _added(name: str, x: Array, residual: Array) -> Array:
    left, right = operands.promoted(x, residual, floating=True)
    if left.shape != right.shape:
        raise ShapeError(f"{name}: x {left.shape} and residual {right.shape} differ. Give them one shape.")
    return Array(left + right)


def add_layer_norm(
    x: Array, residual: Array, weight: Array | None, bias: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """The layer norm of `x + residual`, and that sum."""
    total = _added("add_layer_norm", x, residual)
    return _norm("add_layer_norm", total, weight, bias, eps, center=True), total


def add_rms_norm(
    x: Array, residual: Array, weight: Array | None, bias: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """The RMS norm of `x + residual`, and that sum."""
    total = _added("add_rms_norm", x, residual)
    return _norm("add_rms_norm", total, weight, bias, eps, center=False), total


def _with_channels(name: str, x: Array, min_axes: int = 2) -> Node:
    node = operands.as_float(x)
    if node.ndim < min_axes:
        raise ShapeError(f"{name}: the input {node.shape} needs {min_axes} axes or more: [batch, channels, ...].")
    return node


def layer_norm_2d(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the channels of [N, C, H, W], at each pixel."""
    node = _with_channels("layer_norm_2d", x)
    affine = affine_operands("layer_norm_2d", node, 1, weight, bias)
    last = NORM.all(node.permute(0, *range(2, node.ndim), 1), *affine, eps=float(eps), center=True)[0]
    return Array(last.permute(0, node.ndim - 1, *range(1, node.ndim - 1)))


def _grouped(name: str, x: Node, groups: int, weight: Array | None, bias: Array | None, eps: float) -> Array:
    return Array(GROUP_NORM.all(x, *affine_operands(name, x, 1, weight, bias), groups=groups, eps=float(eps))[0])


def group_norm(
    x: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalises each of `num_groups` groups of channels of [N, C, ...], with all their pixels."""
    node = _with_channels("group_norm", x)
    if not isinstance(num_groups, int) or num_groups < 1 or node.shape[1] % num_groups:
        raise ArgumentError(f"group_norm: num_groups is {num_groups!r}. Use a divisor of the {node.shape[1]} channels.")
    return _grouped("group_norm", node, num_groups, weight, bias, eps)


def _running(name: str, x: Node, mean: Array | None, variance: Array | None, is_needed: bool) -> list[Node]:
    if mean is None and variance is None and not is_needed:
        return []
    if mean is None or variance is None:
        raise ArgumentError(f"{name}: pass both running_mean and running_var, or use the input's statistics alone.")
    if not is_needed and not (isinstance(mean, Array) and isinstance(variance, Array)):
        raise DTypeError(f"{name} updates running_mean and running_var in place. Pass arrays made by pg.asarray.")
    return _vectors(name, x, 1, running_mean=(mean, 0), running_var=(variance, 1))


def _moved_statistics(keep: Node, share: Node, unbias: Node, *statistics: Node) -> list[Node]:
    old_mean, old_variance, mean, variance = statistics
    pairs = (old_mean, mean), (old_variance, variance * unbias)
    return [(old.astype(seen.dtype) * keep + seen * share).astype(old.dtype) for old, seen in pairs]


def _track(running: tuple[Any, Any], mean: Node, variance: Node, unbias: float, momentum: float | Array) -> None:
    """Moves the running mean and variance towards those of a batch, whose variance is multiplied by `unbias`."""
    if isinstance(momentum, Array):
        keep = 1 - (share := momentum._value.astype(mean.dtype))
    else:
        keep, share = mean.scalar(1 - float(momentum)), mean.scalar(float(momentum))
    old = running[0]._value, running[1]._value
    inputs = keep, share, mean.scalar(unbias), *old, mean, variance
    if active.tracer is None and not active.mappings and all(x.device is mean.device for x in inputs):
        moved: Sequence[Node] = inlined_call(_moved_statistics, (), inputs, (old[0].type, old[1].type))
    else:
        moved = _moved_statistics(*inputs)
    for array, node in zip(running, moved, strict=True):
        array._value = STOP_GRADIENT(node)
        note_write(array)


def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float | Array = 0.1,
    eps: float = 1e-5,
) -> Array:
    """For each channel of [N, C, ...]. In training it uses the batch's statistics, and updates the running ones."""
    node = _with_channels("batch_norm", x)
    scale, shift = affine_operands("batch_norm", node, 1, weight, bias)
    running = _running("batch_norm", node, running_mean, running_var, not training)
    if not training:
        return Array(rescaled(node, running[0], running[1], scale, shift, float(eps)))
    if node.size == 0:
        return Array(node)
    if (count := node.size // node.shape[1]) == 1:
        raise ShapeError(f"batch_norm: {node.shape} has one value for each channel. Train on more, or call eval().")
    with using_mode("source", user_source()):  # The caller's line is found once, for a dozen nodes.
        out, mean, variance = BATCH_NORM.all(node, scale, shift, eps=float(eps))
        if running:
            _track((running_mean, running_var), mean, variance, count / (count - 1), momentum)
    return Array(out)


def instance_norm(
    x: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """For each channel of each example of [N, C, ...]."""
    node = _with_channels("instance_norm", x, 3)
    running = _running("instance_norm", node, running_mean, running_var, not use_input_stats)
    if not use_input_stats:
        scale, shift = affine_operands("instance_norm", node, 1, weight, bias)
        return Array(rescaled(node, running[0], running[1], scale, shift, float(eps)))
    if node.size == 0:
        return Array(node)
    batch, channels, area = *node.shape[:2], math.prod(node.shape[2:])
    if area == 1:
        raise ShapeError(f"instance_norm: {node.shape} has one value for each channel. Pass a larger input.")
    if running:
        planes = node.wide().reshape((batch, channels, area))
        means = planes.row_mean()
        variance = ((planes - means) * (planes - means)).sum((0, 2)) / (batch * (area - 1))
        _track((running_mean, running_var), means.sum((0, 2)) / batch, variance, 1.0, momentum)
    return _grouped("instance_norm", node, channels, weight, bias, eps)


def normalize(x: Array, p: float = 2.0, axis: int | tuple[int, ...] = 1, eps: float = 1e-12) -> Array:
    """Divides by the `p`-norm along `axis`, or by `eps` where that is larger."""
    node = sensitive_float(x)
    length = norms.vector_norm(Array(node.wide()), axis=axis, keepdims=True, ord=p)._value
    return Array((node.wide() / length.maximum(eps).astype(node.wide().dtype)).astype(node.dtype))
