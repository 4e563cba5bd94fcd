"""Keeps whole the ops that PyTorch would take apart before a back end sees them, so that they reach our fused kernels.

While AOTAutograd traces, each becomes an op of ours with a derivative of ours.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._subclasses.functional_tensor import disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

from parigrad.frontends import namespace as pg
from parigrad.frontends.torch.aten import RULES, attention, sampling
from parigrad.frontends.torch.aten.derivatives import pulled_back
from parigrad.frontends.torch.aten.layers import grouped_mm, grouped_mm_backward
from parigrad.frontends.torch.aten.table import Rule
from parigrad.frontends.torch.backend.layouts import example, inverse, memory_order
from parigrad.frontends.torch.conversion import from_tensor, to_tensor
from parigrad.ops.dropout import survivor_mask

aten = torch.ops.aten
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_library = torch.library.Library("parigrad", "DEF")


def _define(schema: str, rule: Rule, fake: Callable[..., Any]) -> Any:
    op = getattr(torch.ops.parigrad, _library.define(schema)).default

    def eagerly(*args: Any) -> Any:
        """For a graph whose part around it is left to PyTorch."""
        results = tree_map_only(pg.Array, to_tensor, rule(*tree_map_only(Tensor, from_tensor, args)))
        return tree_map(lambda like, x: torch.empty_like(like).copy_(x), fake(*args), results)

    _library.impl(op, eagerly, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    RULES[op] = rule
    return op


def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As PyTorch writes it in other ops."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def _unrecorded(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch checks the arguments, and shows the strides that later views count on."""

    def stand_in(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    with disable_proxy_modes_tracing(), disable_functional_mode():
        return _composite(op, *tree_map_only(Tensor, stand_in, args), **kwargs)


def _with_our_derivative(op: Any) -> Callable[..., Tensor]:
    """For an op that is differentiable in its first argument. Only the arguments are saved for the backward pass."""
    name, parameters = op._opname, op._schema.arguments
    arguments = re.sub(r"=[^,]+", "", str(op._schema).partition("(")[2].partition(")")[0])  # Without the defaults.

    def gradient(grad: pg.Array, x: pg.Array, *rest: Any) -> pg.Array:
        return pulled_back(lambda x: RULES[op](x, *rest), grad, x)[0]

    forward = _define(f"{name}({arguments}) -> Tensor", RULES[op], functools.partial(_composite, op))
    backward = _define(
        f"{name}_backward(Tensor grad, {arguments}) -> Tensor", gradient, lambda _, x, *rest: torch.empty_like(x)
    )

    def save(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])
        ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]

    def pull_back(ctx: Any, grad: Tensor) -> Any:
        inputs = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return backward(grad, *inputs), *[None] * (len(inputs) - 1)

    torch.library.register_autograd(forward, pull_back, setup_context=save, lib=_library)
    return lambda *args: forward(*args, *[x.default_value for x in parameters[len(args) :]])


_max_pool2d = _with_our_derivative(aten.max_pool2d.default)  # PyTorch's own saves an int64 for each result.
_cross_entropy_loss = _with_our_derivative(aten.cross_entropy_loss.default)


def _cross_entropy(logits: Tensor, target: Tensor, *options: Any) -> Any:
    has_learned_weights = any(isinstance(x, Tensor) and x.requires_grad for x in options)
    if logits.ndim == 1 or target.is_floating_point() or has_learned_weights:
        return NotImplemented
    is_widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
    return _cross_entropy_loss(logits.float() if is_widened else logits, target, *options)


def _by_length(like: Tensor, width: Any) -> Tensor:
    """[batch, heads, length, width], lying as our kernels write it."""
    return like.new_empty((like.shape[0], like.shape[2], like.shape[1], width)).transpose(1, 2)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _by_length(q, v.shape[3]), q.new_empty((2, *q.shape[:3]), dtype=torch.promote_types(q.dtype, torch.float32))


def _fake_attention_backward(grad: Tensor, out: Tensor, statistics: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    q, k, v, mask = operands[:4]
    for_mask = mask.new_empty(mask.shape) if mask is not None and mask.is_floating_point() else q.new_empty(0)
    return *(_by_length(x, x.shape[3]) for x in (q, k, v)), for_mask


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, bool causal, float? scale"
_ATTENTION = _define(f"attention({_OPERANDS}) -> (Tensor, Tensor)", attention.forward, _fake_attention)
_ATTENTION_BACKWARD = _define(
    f"attention_backward(Tensor grad, Tensor out, Tensor statistics, {_OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor)",
    attention.backward,
    _fake_attention_backward,
)


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _attention_gradients(ctx: Any, grad: Tensor, _: Any) -> Any:
    *grads, for_mask = _ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, for_mask if ctx.needs_input_grad[3] else None, *[None] * 4


torch.library.register_autograd(_ATTENTION, _attention_gradients, setup_context=_save_attention, lib=_library)


def _new_key(like: Tensor) -> Tensor:
    return torch.randint(1 << 32, (2,), device=like.device)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **rest: Any
) -> Any:
    like = _unrecorded(aten.scaled_dot_product_attention.default, q, k, v, mask, p, causal, **rest)
    if not 2 <= q.ndim == k.ndim == v.ndim <= 4 or 0 in (example(x.numel()) for x in (q, k, v)):
        return NotImplemented
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    batch, heads = (1, 1, *like.shape)[-4:-2]
    if k.shape[1] != v.shape[1]:
        return NotImplemented
    q, k, v = q.expand(batch, heads, -1, -1), k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    out = _ATTENTION(q, k, v, mask, _new_key(q) if p else None, p, causal, rest.get("scale"))[0]
    order = memory_order(like.stride())
    return out[(0,) * (4 - like.ndim)].permute(order).contiguous().permute(inverse(order))


_KEPT = _define(
    "kept(Tensor key, SymInt[] shape, float p) -> Tensor",
    lambda key, shape, p: pg.Array(survivor_mask(key.astype(pg.uint32)._value, tuple(shape), p)),
    lambda key, shape, p: key.new_empty(shape, dtype=torch.bool),
)


def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """A decomposition whose only draw is a key, from which the backward pass makes the mask again."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    order = memory_order(x.stride())
    kept = _KEPT(_new_key(x), [x.shape[axis] for axis in order], p).permute(inverse(order))
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


_GROUPED = "Tensor x, Tensor weights, Tensor offs"
_GROUPED_MM = _define(
    f"grouped_mm({_GROUPED}) -> Tensor", grouped_mm, lambda x, weights, _: x.new_empty((x.shape[0], weights.shape[2]))
)
_GROUPED_MM_BACKWARD = _define(
    f"grouped_mm_backward({_GROUPED}, Tensor grad) -> (Tensor, Tensor)",
    grouped_mm_backward,
    lambda x, weights, *_: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
)
torch.library.register_autograd(
    _GROUPED_MM,
    lambda ctx, grad: (*_GROUPED_MM_BACKWARD(*ctx.saved_tensors, grad), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lib=_library,
)


def _use_our_grouped_mm(graph: fx.Graph) -> None:
    """In some versions of transformers its derivative reads values, for which Dynamo would run the model uncompiled."""
    for node in graph.nodes:
        if str(node.target).startswith("transformers.grouped_mm_fallback") and len(node.args) + len(node.kwargs) == 3:
            given = dict(zip(("input", "weight", "offs"), node.args, strict=False)) | node.kwargs
            node.target, node.args, node.kwargs = _GROUPED_MM, (given["input"], given["weight"], given["offs"]), {}
            graph.owning_module.recompile()


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.max_pool2d.default: _max_pool2d,
    **sampling.UPSAMPLING,
}


def _replaced(op: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    shapes = [x.shape for x in (first, *args) if isinstance(x, Tensor)]
    is_plain = first.device.type in ("cpu", "cuda") and first.is_floating_point() and not first.is_nested
    is_known = is_plain and all(example(n) is not None for shape in shapes for n in shape)
    result = _REPLACEMENTS[op](first, *args, **kwargs) if is_known else NotImplemented
    return _composite(op, first, *args, **kwargs) if result is NotImplemented else result


@contextlib.contextmanager
def keeping_ops_whole(module: fx.GraphModule) -> Iterator[None]:
    """It reaches only a thread that is tracing. Our ops have no rules for `torch.func` or forward derivatives."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    homes = {str(getattr(node.target, "__module__", "")) for graph in graphs for node in graph.nodes}
    is_transformed = any("functorch" in home or "forward_ad" in home for home in homes)
    earlier = {op: dict(op.py_kernels) for op in _REPLACEMENTS if not is_transformed}
    for graph in () if is_transformed else graphs:
        _use_our_grouped_mm(graph)
    try:
        for op in earlier:
            op.py_kernels.pop(DispatchKey.Autograd, None)
            op.py_kernels[_COMPOSITE] = functools.partial(_replaced, op)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in earlier.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def _prefer_recomputing(nodes: list[fx.Node]) -> None:
    for node in nodes:
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def mark_what_to_save(joint: fx.Graph) -> None:
    """Draws are saved even in a checkpointed block. Logits are saved before they are widened, in half the memory."""
    for node in joint.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif node.target is _KEPT:
            _prefer_recomputing([node, *(x for x in node.users if getattr(x.target, "is_view", False))])
        elif node.target is torch.ops.parigrad.cross_entropy_loss.default:
            chain = [node.args[0]]
            while getattr(chain[-1].target, "is_view", False):
                chain.append(chain[-1].args[0])
            if chain[-1].target is aten._to_copy.default:
                _prefer_recomputing(chain)
