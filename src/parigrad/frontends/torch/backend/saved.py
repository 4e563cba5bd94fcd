"""Lets a convolutional network save its activations channels last, whatever strides PyTorch has given them.

Only our backward pass reads them, and it takes any strides. Otherwise both passes would transpose each of them.
"""

import math

import torch
from torch import fx

from parigrad.backends import available, backend_for
from parigrad.core.devices import Device
from parigrad.frontends.torch.backend.layouts import typical
from parigrad.frontends.torch.backend.partition import is_view, is_write, tensors_of
from parigrad.library.convolution.common import ConvolutionWork, is_best_channels_last

CHANNELS_LAST = "parigrad_channels_last"  # A key in the `meta` of a forward pass's result, or a backward pass's input.
_CONVOLUTION = torch.ops.aten.convolution.default
_ALIASES = torch.ops.aten.alias.default, torch.ops.aten.detach.default


def _work(node: fx.Node) -> ConvolutionWork:
    (x,), (weight,), (result,) = (tensors_of(each) for each in (*node.all_input_nodes[:2], node))
    is_transposed, _, groups = node.args[6:]
    batch, _, *windows = map(typical, (x if is_transposed else result).shape)
    is_half = x.dtype in (torch.bfloat16, torch.float16)
    return ConvolutionWork(batch * math.prod(windows) * typical(weight.numel()), is_half, groups != 1)


def _wants_channels_last(graph: fx.Graph, device: Device | None) -> bool:
    nodes = [x for x in graph.find_nodes(op="call_function", target=_CONVOLUTION) if len(x.all_input_nodes) > 1]
    if not nodes or (device is None and (home := nodes[0].meta["val"].device).type != "cuda"):
        return False
    return is_best_channels_last(backend_for(device or available(str(home))).target, [*map(_work, nodes)])


def _images(graph: fx.Graph) -> set[fx.Node]:
    """The convolutions' weights and results, and all that follows from those without moving their axes."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is _CONVOLUTION:
            found.update([node, *node.all_input_nodes[1:2]])
        elif (node.target in _ALIASES or not is_view(node)) and (made := tensors_of(node)):
            sources = [x for operand in node.all_input_nodes if operand in found for x in tensors_of(operand)[:1]]
            if any(x.ndim == made[0].ndim for x in sources):
                found.add(node)
    return found


def _bases_of_views(nodes: list[fx.Node]) -> set[fx.Node]:
    found = set()
    for node in nodes:
        while is_view(node):
            found.add(node := node.all_input_nodes[0])
    return found


def mark_channels_last(forward: fx.Graph, backward: fx.Graph, visible: int, device: Device | None) -> None:
    """`visible` counts the forward pass's first results, which the user gets."""
    if not _wants_channels_last(forward, device):
        return
    if any("strided" in str(node.target) for graph in (forward, backward) for node in graph.nodes):
        return
    results, gradients = (graph.output_node() for graph in (forward, backward))
    kept = {*results.args[0][:visible], *_bases_of_views(results.all_input_nodes)}
    kept |= _bases_of_views([x for node in forward.nodes if is_write(node) for x in node.all_input_nodes])
    shown = {*gradients.all_input_nodes, *_bases_of_views(gradients.all_input_nodes)}
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder") if node not in shown}
    for node in _images(forward).intersection(results.all_input_nodes) - kept:
        if (
            node.op == "call_function"
            and node.name in inputs
            and not is_view(node)
            and node.meta["val"].is_contiguous()
        ):
            node.meta[CHANNELS_LAST] = inputs[node.name].meta[CHANNELS_LAST] = True


def unmark_channels_last(graph: fx.Graph) -> None:
    """For a pass in which PyTorch runs some ops, which count on its own strides."""
    for node in list(graph.nodes):
        if node.meta.pop(CHANNELS_LAST, False) and node.op == "placeholder":
            with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
                plain = graph.call_method("contiguous", (node,))
            plain.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(plain, lambda user, plain=plain: user is not plain)
