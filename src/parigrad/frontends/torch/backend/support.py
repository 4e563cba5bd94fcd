"""Decides which nodes of an ATen graph we run. Each rule is tried first, so a form that it refuses goes to PyTorch."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from parigrad.arrays.array import Array
from parigrad.backends import available
from parigrad.core.devices import Device
from parigrad.core.errors import ShapeError
from parigrad.frontends.torch.aten import RULES
from parigrad.frontends.torch.aten.table import TAKE_NODE
from parigrad.frontends.torch.backend.layouts import is_dense, typical
from parigrad.frontends.torch.backend.partition import is_scalar, is_view, is_write, tensors_of
from parigrad.frontends.torch.backend.tracing import traced
from parigrad.frontends.torch.conversion import from_torch_dtype
from parigrad.frontends.torch.interpreter import run_node
from parigrad.graph.node import ArrayType


def sort_nodes(graph: fx.Graph, device: Device | None) -> tuple[set[fx.Node], dict[fx.Node, str]]:
    """The nodes that we run, and why each other op on tensors is left to PyTorch."""
    ours: set[fx.Node] = set()
    reasons: dict[fx.Node, str] = {}
    trials: dict[Hashable, str | None] = {}
    addressed = _addressed(graph)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is operator.getitem:
            is_ours = node.args[0] in ours
        elif is_scalar(node):
            is_ours = node.target in RULES and typical(node.meta["val"]) is not None and not _reads_values(node)
        elif is_write(node) or not tensors_of(node):  # An assertion has none.
            is_ours = False
        else:
            if (reason := _obstacle(node, node in addressed)) is None:
                _state_dtype(node)
                if (key := _signature(node)) not in trials:
                    trials[key] = _trial(node, device or available(str(tensors_of(node)[0].device)))
                reason = trials[key]
            if not (is_ours := reason is None):
                reasons[node] = reason
        if is_ours:
            ours.add(node)
    return ours, reasons


def _addressed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory an `as_strided` sees. A view, or a result with gaps, has its layout from its operands."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        inherits = node in found and (is_view(node) or not all(map(_is_dense, tensors_of(node))))
        if inherits or "as_strided" in str(node.target):
            found.update(node.all_input_nodes)
    return found


def _reads_values(node: fx.Node) -> bool:
    return node.target in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)


def _obstacle(node: fx.Node, shows_memory: bool) -> str | None:
    if node.target not in RULES or not isinstance(node.target, torch._ops.OpOverload):
        return "there is no rule for it"
    results, operands = tensors_of(node), [x for operand in node.all_input_nodes for x in tensors_of(operand)]
    home = results[0].device
    if any(x.layout != torch.strided for x in results + operands):
        return "it has a sparse tensor"
    if home.type not in ("cpu", "cuda"):
        return f"it runs on {home}"
    if any(x.device != home and x.ndim for x in operands) or node.kwargs.get("pin_memory"):
        return "it moves a tensor to other memory"
    numbers = [x.meta["val"] for x in node.all_input_nodes if is_scalar(x)]
    if any(typical(n) is None for n in numbers):
        return "it takes a number that was read from a tensor"
    if not set(free_unbacked_symbols(results)) <= set(free_unbacked_symbols(numbers + operands)):
        return "the size of its result depends on a tensor's values"
    if any(user.target is operator.getitem and user.users and not tensors_of(user) for user in node.users):
        return "it returns more than tensors"
    if not is_view(node) and (shows_memory or "strided" in str(node.target)) and not all(map(_is_dense, results)):
        return "its result has gaps in memory"
    if "as_strided" in str(node.target) and _counts_from_an_inputs_memory(node):
        return "its offset is into an input's memory, where the input may lie anywhere"
    return None


def _counts_from_an_inputs_memory(node: fx.Node) -> bool:
    """Dynamo guards an input's strides, but not its offset."""
    given = dict(zip((x.name for x in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
    base = node.all_input_nodes[0]
    while is_view(base):
        base = base.all_input_nodes[0]
    return given.get("storage_offset") is not None and base.op == "placeholder"


def _is_dense(fake: torch.Tensor) -> bool:
    shape, strides = [typical(n) for n in fake.shape], [typical(n) for n in fake.stride()]
    if None in shape + strides:
        return False
    return 0 in shape or (is_dense(shape, strides) and typical(fake.storage_offset()) == 0)


def _state_dtype(node: fx.Node) -> None:
    """The rules do not know PyTorch's default dtype, so an op that makes a tensor of numbers is told it."""
    takes_dtype = any(x.name == "dtype" and x.kwarg_only for x in node.target._schema.arguments)
    if takes_dtype and node.kwargs.get("dtype") is None and not any(map(tensors_of, node.all_input_nodes)):
        node.update_kwarg("dtype", tensors_of(node)[0].dtype)


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(map(typical, value.shape)), value.dtype, value.device
    return typical(value)


def _signature(node: fx.Node) -> Hashable:
    """Equal layers need one trial."""
    if node.target in TAKE_NODE:
        return node
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: _described(x.meta.get("val")))
    return node.target, repr(arguments), tuple(_used_results(node))


def _used_results(node: fx.Node) -> dict[Any, torch.Tensor]:
    """By their positions, or under `None` if the op has only one."""
    if isinstance(value := node.meta["val"], torch.Tensor):
        return {None: value}
    return {user.args[1]: user.meta["val"] for user in node.users if user.target is operator.getitem and user.users}


def _trial(node: fx.Node, device: Device) -> str | None:
    """Traces the rule at the sizes of the example, and says what went wrong."""
    operands = node.all_input_nodes

    def attempt(*values: Any) -> None:
        result = run_node(node, dict(zip(operands, values, strict=True)))
        for number, fake in _used_results(node).items():
            array, wanted = result if number is None else result[number], _stand_in(fake)
            if not isinstance(array, Array) or array.shape != wanted.shape:
                raise ShapeError(f"its rule gives {getattr(array, 'shape', array)} for the shape {wanted.shape}.")

    try:
        traced(attempt, [_stand_in(operand.meta["val"]) for operand in operands], device)
    except Exception as error:  # Whatever the fault, PyTorch can run the op, and the user is told.
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ArrayType(tuple(map(typical, value.shape)), from_torch_dtype(value.dtype))
    return typical(value)
