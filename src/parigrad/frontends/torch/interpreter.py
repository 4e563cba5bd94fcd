"""Runs a functional FX graph of ATen ops on our arrays. Its symbolic sizes are plain arithmetic on our shapes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from parigrad.core.modes import modes, using_mode
from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten import RULES
from parigrad.frontends.torch.aten.table import TAKE_NODE
from parigrad.frontends.torch.conversion import from_tensor, from_torch_dtype
from parigrad.frontends.torch.sources import source_of

# They say where a tensor lies and how, which changes none of its values.
_PLACEMENT = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})


def missing_ops(graph_module: Any) -> list[str]:
    """The names of the ops that have no rule, in the graph and in those that it calls."""
    graphs = [module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return sorted(str(target) for target in targets if target not in RULES)


def _argument(value: Any, values: dict[Any, Any]) -> Any:
    if isinstance(value, torch.fx.Node):
        return values[value]
    if isinstance(value, list | tuple):
        return [_argument(item, values) for item in value]
    return from_torch_dtype(value) if isinstance(value, torch.dtype) else value


def _conformed(result: Any, example: Any) -> Any:
    """The result in the dtype that PyTorch inferred. Some of our functions keep low-precision results wider."""
    if isinstance(result, list | tuple) and isinstance(example, list | tuple):
        return [_conformed(item, like) for item, like in zip(result, example, strict=True)]
    if isinstance(result, pg.Array) and isinstance(example, torch.Tensor):
        return result.astype(from_torch_dtype(example.dtype), copy=False)
    return result


def run_node(node: Any, values: dict[Any, Any]) -> Any:
    """The result of one call, given the values of the nodes before it."""
    if (rule := RULES.get(node.target)) is None:
        raise pg.ArgumentError(f"parigrad has no rule for {node.target}. Write that step with other ops.")
    options = {name: _argument(value, values) for name, value in node.kwargs.items() if name not in _PLACEMENT}
    if node.target in TAKE_NODE:
        options["node"] = node
    return _conformed(rule(*_argument(node.args, values), **options), node.meta.get("val"))


def _attribute(graph_module: Any, name: str) -> Any:
    value = operator.attrgetter(name)(graph_module)
    if isinstance(value, torch.fx.GraphModule):
        return lambda *inputs: run_graph(value, inputs)
    return from_tensor(value) if isinstance(value, torch.Tensor) else value


def run_graph(graph_module: Any, inputs: Sequence[Any]) -> list[Any]:
    """The graph's outputs, for an array or a number at each placeholder. New arrays go to the default device."""
    with using_mode("source", modes.source):
        return _run_nodes(graph_module, inputs)


def _run_nodes(graph_module: Any, inputs: Sequence[Any]) -> list[Any]:
    graph = graph_module.graph
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    last_users = {used: node for node in graph.nodes for used in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "output":
            outputs = _argument(node.args[0], values)
            return outputs if isinstance(outputs, list) else [outputs]
        if node.op == "get_attr":
            values[node] = _attribute(graph_module, node.target)
        elif node.op != "placeholder":
            modes.source = source_of(node) or modes.source  # A node that PyTorch added joins the one before it.
            values[node] = run_node(node, values)
        for used in node.all_input_nodes:
            if last_users[used] is node:  # An array that is still held would be stored, and not fused away.
                del values[used]
    return []
