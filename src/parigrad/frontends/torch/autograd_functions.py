"""A `torch.autograd.Function` as a `custom_vjp`. `torch.export` alone keeps only its forward pass.

The backward pass is traced straight after the forward pass, on stand-ins for the cotangents, so that both share their
symbolic sizes. It is then cut out of the exported graph.
"""

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten.table import RULES
from parigrad.frontends.torch.gradient_stops import GradientStops
from parigrad.frontends.torch.interpreter import run_graph

Tensors = list[torch.Tensor]
_patching = threading.RLock()


@torch.library.custom_op("parigrad::cotangent", mutates_args=())
def _cotangent(output: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(output)


@torch.library.custom_op("parigrad::with_backward", mutates_args=())
def _with_backward(outputs: Tensors, cotangents: Tensors, inputs: Tensors, grads: Tensors, refusal: str) -> Tensors:
    return [x.clone() for x in outputs]


_cotangent.register_fake(torch.empty_like)
_with_backward.register_fake(lambda outputs, *_: [torch.empty_like(x) for x in outputs])


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _is_among(x: Any, others: Any) -> bool:
    return any(x is other for other in others)


class _FunctionContext(FunctionCtx):
    to_save = non_differentiable = dirty_tensors = ()
    saved_tensors = property(lambda self: tuple(self.to_save))

    def __init__(self, args: Any) -> None:
        self.needs_input_grad = tuple(map(_is_inexact, args))  # Any of them may be differentiated later.


def _gradients(kind: Any, context: _FunctionContext, args: Any, cotangents: list[Any]) -> tuple[Tensors, Tensors]:
    """The arguments that get a gradient, and those gradients."""
    if context.dirty_tensors:
        raise pg.TraceError("it writes to an input.")
    context.__dict__ = tree_map_only(torch.Tensor, torch.clone, vars(context))  # `backward` may write to them.
    backward = kind.backward if kind.vjp is torch.autograd.Function.vjp else kind.vjp
    grads = backward(context, *tree_map_only(torch.Tensor, torch.clone, cotangents))
    grads = grads if isinstance(grads, tuple) else (grads,)
    pairs = [(x, grads[n]) for n, x in enumerate(args) if _is_inexact(x) and grads[n] is not None]
    return [x for x, _ in pairs], [grad.sum_to_size(x.shape).to(x.dtype) for x, grad in pairs]


def _traced_apply(kind: Any, args: Any, kwargs: Any, state: Tensors) -> Any:
    if kind is CheckpointFunction:  # It changes only what is kept in memory.
        return args[0](*args[2:])
    context, is_differentiated = _FunctionContext(args), torch.is_grad_enabled()
    with torch.no_grad():
        if _is_setup_context_defined(kind.setup_context):
            kind.setup_context(context, args, result := kind.forward(*args, **kwargs))
        else:
            result = kind.forward(context, *args, **kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    smooth = [n for n, x in enumerate(results) if _is_inexact(x) and not _is_among(x, context.non_differentiable)]
    written = {n: x for n, x in enumerate(results) if _is_among(x, context.dirty_tensors)}
    results = [x.detach() if _is_inexact(x) else x for x in results]
    if is_differentiated and smooth:
        for n, output in zip(smooth, _marked(kind, context, args, results, smooth, state), strict=True):
            results[n] = written[n].copy_(output) if n in written else output
    return tuple(results) if isinstance(result, tuple) else results[0]


def _marked(
    kind: Any, context: _FunctionContext, args: Any, results: list[Any], smooth: list[int], state: Tensors
) -> Tensors:
    """The results at the places in `smooth`, passed through the op that holds their backward pass."""
    versions = [x._version for x in state]
    given = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in results]
    for n in smooth:
        given[n] = _cotangent(results[n])
    with torch.no_grad():
        try:
            (inputs, grads), refusal = _gradients(kind, context, args, given), ""
        except Exception as error:  # The forward pass is still of use.
            inputs, grads = list(filter(_is_inexact, args)), []
            refusal = f"the backward of {kind.__name__} cannot be traced: {str(error).strip().partition(chr(10))[0]}"
    if versions != [x._version for x in state]:
        _refuse(f"the backward of {kind.__name__} writes to the model's tensors.")
    return _with_backward([results[n] for n in smooth], [given[n] for n in smooth], inputs, grads, refusal)


@contextlib.contextmanager
def tracing_backward_passes(state: Tensors) -> Iterator[None]:
    """It patches the base of `Function`, since code often keeps a bound `apply` under another name."""

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        # The mode is off in other threads and inside PyTorch's ops, some of which have a `Function` of their own.
        is_models = any(isinstance(mode, GradientStops) for mode in _get_current_function_mode_stack())
        if is_models and issubclass(kind, torch.autograd.Function):
            return _traced_apply(kind, args, kwargs, state)
        return super(_SingleLevelFunction, kind).apply(*args, **kwargs)

    with _patching, mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


def _downstream(graph: fx.Graph, starts: list[fx.Node]) -> set[fx.Node]:
    """The nodes that depend on the values of these, and not merely on their sizes."""
    found = set(starts)
    for node in graph.nodes:
        if "sym_" not in str(node.target) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _subgraph(module: Any, cotangents: list[fx.Node], grads: list[fx.Node]) -> tuple[Any, list[fx.Node]]:
    """A graph from the cotangents and the residuals to the gradients, and those residuals."""
    inside, needed, graph = _downstream(module.graph, cotangents) - {*cotangents}, dict.fromkeys(grads), fx.Graph()
    for node in reversed(module.graph.nodes):
        if node in needed and node in inside:
            needed |= dict.fromkeys(node.all_input_nodes)
    residuals = [node for node in needed if node not in inside and node not in cotangents]
    copies = {node: graph.placeholder(node.name) for node in (*cotangents, *residuals)}
    for node in module.graph.nodes:
        if node in needed and node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in grads])
    return types.SimpleNamespace(graph=graph), residuals


def cut_out_backward_passes(module: Any) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.parigrad.with_backward.default):
        outputs, cotangents, inputs, grads, refusal = node.args
        backward, residuals = (None, []) if refusal else _subgraph(module, list(cotangents), list(grads))
        node.args = outputs, inputs, residuals, backward, refusal
    stand_ins = graph.find_nodes(op="call_function", target=torch.ops.parigrad.cotangent.default)
    if graph.output_node() in (unwanted := _downstream(graph, stand_ins)):
        _refuse("a backward keeps its gradients in the model.")
    for node in reversed(graph.nodes):
        if node in unwanted and not node.users:
            graph.erase_node(node)


def _refuse(reason: str) -> Any:
    raise pg.TraceError(
        f"from_torch: {reason} Write that torch.autograd.Function with ordinary ops and detach(), or use torch.compile."
    )


_differentiable_once = pg.custom_vjp(lambda grads, inputs: grads)
_differentiable_once.defvjp(lambda grads, inputs: (grads, None), lambda *_: _refuse("a backward has no derivative."))


def _custom_derivative(outputs: list[Any], inputs: list[Any], residuals: list[Any], backward: Any, refusal: str) -> Any:
    def pull_back(kept: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        if refusal:
            _refuse(refusal)
        with pg.default_device(cotangents[0].device):
            return None, _differentiable_once(run_graph(backward, [*cotangents, *kept[1]]), kept[0]), None

    function = pg.custom_vjp(lambda outputs, inputs, residuals: outputs)
    function.defvjp(lambda outputs, *kept: (function(outputs, *kept), kept), pull_back)
    return function(outputs, inputs, residuals)


RULES[torch.ops.parigrad.cotangent.default] = pg.zeros_like  # What remains of one is asked only for its sizes.
RULES[torch.ops.parigrad.with_backward.default] = _custom_derivative
