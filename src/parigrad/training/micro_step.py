"""What a `Trainer` compiles: one micro-batch's gradients, added to the sums or used for the update."""

from collections.abc import Callable, Mapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.elementwise import where
from parigrad.arrays.scopes import host_effect
from parigrad.core.dtypes import float32, widened
from parigrad.core.errors import ArgumentError
from parigrad.core.modes import using_mode
from parigrad.core.trees import Stateful
from parigrad.distributed import world
from parigrad.distributed.collectives import in_buckets
from parigrad.nn.module import Module
from parigrad.optim import Optimizer
from parigrad.optim.clipping import clip_grad_norm, global_norm
from parigrad.transforms.derivatives import value_and_grad

# Weighted sums over an update's micro-batches so far, under "weight", "loss" and "grad." with a parameter's name.
Sums = dict[str, Array]


class _Watched(Stateful):
    """A dict's arrays, which `grad` then knows by identity, however the loss function reaches them."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def _trainable(self) -> dict[str, Array]:
        return dict(self._arrays)


def _loss_and_grads(loss_fn: Callable[..., Array], model: Any, *batch: Any) -> tuple[Array, dict[str, Array]]:
    watched = model if isinstance(model, Stateful) else _Watched(model)

    def loss_of(_: Any) -> Array:
        loss = loss_fn(model, *batch)
        if isinstance(loss, Array) and not any(tape.is_open for tape in loss._value.tapes) and world.world_size() == 1:
            raise ArgumentError(
                "the loss depends on none of the trainer's parameters, so nothing would be trained. Compute it from "
                "the model that loss_fn is given, and not from another that it closes over."
            )
        return loss

    with using_mode("random_branch", world.rank()):  # Ranks with one seed must not drop the same elements.
        return value_and_grad(loss_of)(watched)


def check_optimizer(optimizer: Optimizer, parameters: Mapping[str, Array]) -> None:
    own = dict(parameters.items())
    held = {name: array for name, (_, array) in optimizer._members().items()}
    identities = set(map(id, own.values()))
    odd = [name for name, x in held.items() if own.get(name) is not x and (name in own or id(x) in identities)]
    if odd or not own.keys() & held.keys():
        raise ArgumentError(
            f"the optimizer's parameters {(odd or list(held))[:3]} are not the model's arrays of those names, so "
            "the model would not be trained. Make the optimizer from this model's parameters()."
        )


def micro_step(
    loss_fn: Callable[..., Array] | None,
    batch: tuple[Any, ...],
    weight: Array | None,
    sums: Sums,
    optimizer: Optimizer | None,
    max_grad_norm: float | None,
    is_parallel: bool,
) -> Sums | tuple[Array, Array]:
    """With an optimizer, updates and gives the loss and norm. Else adds to `sums`, and gives the entries it lacks.

    Without `loss_fn`, the batch is the loss and gradients themselves. Without `weight`, it is this rank's only one
    in the update, and weighs 1.
    """
    if loss_fn is not None and optimizer is not None:
        check_optimizer(optimizer, batch[0].parameters() if isinstance(batch[0], Module) else batch[0])
    loss, grads = batch if loss_fn is None else _loss_and_grads(loss_fn, *batch)
    if weight is not None or is_parallel:
        terms = _weighted(loss, grads, weight)
        if optimizer is None:
            host_effect(_count)
            for name in terms:
                if name in sums:
                    sums[name] += terms[name]
            return {name: term for name, term in terms.items() if name not in sums}
        totals = sums | {name: sums[name] + term if name in sums else term for name, term in terms.items()}
        if is_parallel:
            totals = _over_ranks(totals)
        divisor = where(totals["weight"] == 0, 1, totals["weight"])
        loss, grads = totals["loss"] / divisor, {name: x / divisor for name, x in under("grad.", totals).items()}
    assert optimizer is not None
    grads, norm = (grads, global_norm(grads)) if max_grad_norm is None else clip_grad_norm(grads, max_grad_norm)
    optimizer.step({name: grads[name] for name in optimizer._members() if name in grads})  # Its names are the model's.
    return loss, norm


def _count() -> None:
    """The trainer counts the micro-batch. So the first is a step too, though it changes no array."""


def _weighted(loss: Array, grads: Mapping[str, Array], weight: Array | None) -> Sums:
    terms = {"loss": loss} | {f"grad.{name}": grad for name, grad in grads.items()}
    if weight is None:
        wide = {name: x.astype(widened(x.dtype)) for name, x in terms.items()}
        return wide | {"weight": Array(loss._value.scalar(1).astype(float32))}
    weight = weight.astype(float32)
    # The mean loss of no tokens is NaN, which a weight of 0 must hide.
    weighted = {name: where(weight == 0, 0, x.astype(widened(x.dtype)) * weight) for name, x in terms.items()}
    return weighted | {"weight": weight}


def _over_ranks(sums: Sums) -> Sums:
    """A backward pass reaches the last parameters first, so their buckets can leave while it works on the others."""
    ordered = {name: sums[name] for name in ("weight", "loss", *reversed(sums))}
    return sums | dict(in_buckets("all_reduce", "a step's gradients", ordered))


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
