"""The scans of Mamba and Mamba-2."""

from parigrad.arrays.array import Array
from parigrad.arrays.operands import as_node, device_among
from parigrad.core.dtypes import FLOATS, float32, float64
from parigrad.core.modes import modes
from parigrad.graph.op import Node
from parigrad.graph.schema import check_dtype, misfit
from parigrad.library.selective_scan.op import LAYOUTS, SELECTIVE_SCAN, mamba2_scan


def _operands(name: str, *arrays: Array | None) -> list[Node]:
    """Those that are given, all in float64 if any is. Otherwise each keeps its dtype, and is widened as it is read."""
    given = [array for array in arrays if array is not None]
    nodes = [as_node(array, device_among(*given)) for array in given]
    for node in nodes:
        check_dtype(name, node.dtype, FLOATS)
    return [node.astype(float64) for node in nodes] if any(node.dtype is float64 for node in nodes) else nodes


def selective_scan(
    x: Array, delta: Array, a: Array, b: Array, c: Array, state: Array | None = None
) -> tuple[Array, Array]:
    """Mamba's scan: at each step `state = exp(delta * a) * state + delta * x * b`, and `y = state @ c`.

    `x` and `delta` are [batch, length, channels], `a` is [channels, states], `b` and `c` are [batch, length, states],
    and `state`, zeros unless given, is [batch, channels, states]. Gives `y`, like `x`, and the last state, which is
    float32 for low-precision inputs.
    """
    nodes = _operands("selective_scan", x, delta, a, b, c, state)
    inputs, steps, rates, into, out_of, *given = nodes
    if (
        inputs.ndim != 3 or rates.ndim != 2 or rates.shape[0] != inputs.shape[2]
    ):  # The state takes its shape from these.
        raise misfit("selective_scan", nodes, LAYOUTS)
    shape = (inputs.shape[0], *rates.shape)
    start = given[0].wide() if given else inputs.wide().filled(0, shape)
    y, last = SELECTIVE_SCAN.all(inputs, steps, rates.wide().broadcast_to(shape), into, out_of, start)
    if not (inputs.size and rates.size):
        return Array(inputs.filled(0)), Array(start)
    return Array(y), Array(last)


def mamba2(x: Array, dt: Array, a: Array, b: Array, c: Array, state: Array | None = None) -> tuple[Array, Array]:
    """Mamba-2's scan: for each head and step `state = exp(dt * a) * state + dt * outer(x, b)`, and `y = state @ c`.

    `x` is [batch, length, heads, width], `dt` is [batch, length, heads] and `a` is [heads]. `b` and `c` are [batch,
    length, groups, states], where consecutive heads share a group. `state`, zeros unless given, is [batch, heads,
    width, states]. Gives `y`, like `x`, and the last state, which is float32 for low-precision inputs.
    """
    nodes = _operands("mamba2", x, dt, a, b, c, state)
    inputs, steps, rates, into, out_of, *given = map(Node.wide, nodes)
    batch, length, heads, width, groups, states = (*inputs.shape, *into.shape[2:], *[0] * 6)[:6]
    shape, mixing = (batch, heads, width, states), (batch, length, groups, states)
    expected = [(batch, length, heads, width), (batch, length, heads), (heads,), mixing, mixing, shape]
    if [node.shape for node in nodes] != expected[: len(nodes)] or not groups or heads % groups:
        layouts = "x [B,T,H,P], dt [B,T,H], a [H], b and c [B,T,G,N] with G dividing H, and state [B,H,P,N]"
        raise misfit("mamba2", nodes, layouts)
    start = given[0] if given else inputs.filled(0, shape)
    if not (inputs.size and states):
        return Array(nodes[0].filled(0)), Array(start)
    attrs = {"tf32": True} if modes.matmul_precision == "tf32" and inputs.dtype is float32 else {}
    y, last = mamba2_scan(inputs, steps, rates, into, out_of, start, **attrs)
    return Array(y.astype(nodes[0].dtype)), Array(last)
