"""The back end of `torch.compile`. AOTAutograd gives it a graph of ATen ops for each of the two passes."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp.decompositions import native_batch_norm_helper
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from parigrad.backends import available
from parigrad.core.devices import Device
from parigrad.core.errors import ArgumentError
from parigrad.frontends.torch.aten import decompositions
from parigrad.frontends.torch.backend.foreach import foreach_decompositions
from parigrad.frontends.torch.backend.partition import is_view, is_write, partition
from parigrad.frontends.torch.backend.saved import mark_channels_last, unmark_channels_last
from parigrad.frontends.torch.backend.segment import CompiledSegment
from parigrad.frontends.torch.backend.support import sort_nodes
from parigrad.frontends.torch.backend.whole_ops import dropout, keeping_ops_whole, mark_what_to_save

aten = torch.ops.aten

# How often each op has run in PyTorch, by its name.
fallbacks: Counter[str] = Counter()


class FallbackWarning(UserWarning):
    """Some ops of a graph run in PyTorch."""


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="parigrad")` calls for each graph that Dynamo captures."""
    options = dict(options or {})
    device = available(options.pop("device")) if "device" in options else None
    if options or mode is not None:
        given = f"the option {next(iter(options))!r}" if options else f"mode={mode!r}"
        raise ArgumentError(f"the parigrad back end does not take {given}. Its only option is 'device'.")

    def compile_pass(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(_compile_aten(graph, device))

    compile_both = aot_autograd(
        fw_compiler=compile_pass,
        decompositions=_decompositions(),
        partition_fn=functools.partial(_split_passes, device),
        keep_inference_input_mutations=True,
    )
    with keeping_ops_whole(module):
        return compile_both(module, example_inputs)


def _decompositions() -> dict[Any, Any]:
    in_evaluation = aten._native_batch_norm_legit_no_training.default  # Its statistics' shapes depend on the device.
    ours = {aten.native_dropout.default: dropout, in_evaluation: _batch_norm_in_evaluation}
    return decompositions() | foreach_decompositions() | ours


def _batch_norm_in_evaluation(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: Any, eps: Any) -> Any:
    return native_batch_norm_helper(x, weight, bias, mean, variance, False, momentum, eps, False)[:3]


def _split_passes(device: Device | None, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """PyTorch chooses what the backward pass computes again, which includes all that is checkpointed."""
    mark_what_to_save(joint.graph)
    _keep_what_read_old_values(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    mark_channels_last(forward.graph, backward.graph, kwargs["num_fwd_outputs"], device)
    return forward, backward


def _keep_what_read_old_values(joint: fx.Graph) -> None:
    """PyTorch would compute it again from an input that the forward pass has since overwritten, such as a queue."""
    aliases = [node.all_input_nodes[0] for node in joint.nodes if is_write(node)]
    # Where autograd must see the write, the graph returns the new value instead.
    returned = [x.mutated_input for x in joint.output_node().meta.get("desc", ()) if hasattr(x, "mutated_input")]
    aliases += [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in returned]
    while aliases:
        for user in aliases.pop().users:
            if is_view(user):
                aliases.append(user)
            elif not is_write(user) and isinstance(user.meta.get("val"), torch.Tensor):
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _compile_aten(module: fx.GraphModule, device: Device | None) -> Callable[..., Any]:
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)  # Tracing has checked it.
    ours, reasons = sort_nodes(module.graph, device)
    if reasons:
        unmark_channels_last(module.graph)
    writes = {node for node in module.graph.nodes if device is None and is_write(node) and node.args[1] in ours}
    run = partition(module, ours, writes, functools.partial(CompiledSegment, device=device)).forward
    if not reasons:
        return run
    counts = Counter(str(node.target) for node in reasons)
    listed = sorted({f"  {node.target}: {reason}" for node, reason in reasons.items()})
    warnings.warn("\n".join(["parigrad leaves these ops to PyTorch:", *listed]), FallbackWarning, stacklevel=1)

    def counted(*inputs: Any) -> Any:
        fallbacks.update(counts)
        return run(*inputs)

    return counted
