"""Norms."""

from parigrad.arrays import operands
from parigrad.arrays.array import Array
from parigrad.core.errors import ArgumentError, ShapeError
from parigrad.core.shapes import as_axis
from parigrad.ops import layers as _layers

__all__ = ["layer_norm", "rms_norm"]


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float, center: bool) -> Array:
    node = operands.as_float(x)
    as_axis(-1, node.ndim)
    affine = []
    for given, neutral in ((weight, 1), (bias, 0)):
        if isinstance(given, int | tuple):
            raise ArgumentError(f"{name} takes no shape: it normalises the last axis. Pass (x, weight, bias).")
        affine.append(node.filled(neutral, node.shape[-1:]) if given is None else operands.as_node(given, node.device))
        if affine[-1].shape != node.shape[-1:]:
            raise ShapeError(f"{name}: weight and bias must have shape {node.shape[-1:]}, not {affine[-1].shape}.")
    return Array(_layers.NORM.all(node, *affine, eps=float(eps), center=center)[0])


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("layer_norm", x, weight, bias, eps, center=True)


def rms_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """Over the last axis."""
    return _norm("rms_norm", x, weight, bias, eps, center=False)
