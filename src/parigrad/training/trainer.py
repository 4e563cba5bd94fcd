"""`Trainer`: gradient accumulation, clipping and the optimizer's update as one compiled step."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parigrad import io
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray, zeros_like
from parigrad.arrays.scopes import active, host_input
from parigrad.core.devices import Device
from parigrad.core.dtypes import float32, int64, uint32
from parigrad.core.errors import ArgumentError, DTypeError, Error, FileError, ShapeError, StateError, TraceError
from parigrad.distributed import world
from parigrad.distributed.collectives import in_buckets
from parigrad.graph.node import ArrayType
from parigrad.nn.module import Module
from parigrad.optim import AdamW, Optimizer
from parigrad.optim.groups import as_groups, is_below, plain
from parigrad.optim.matching import matched
from parigrad.optim.saved_settings import as_json_array, from_json_array
from parigrad.optim.schedules import Schedule
from parigrad.runtime.faults import Outcome, running, saving
from parigrad.tracing.state.values import is_foreign_array
from parigrad.training.metrics import Metrics
from parigrad.training.micro_step import Sums, check_optimizer, micro_step, under
from parigrad.transforms.capture import Capture, capture
from parigrad.transforms.compile import Compiled

FORMAT_VERSION = 2


class Trainer:
    """Trains a module or named arrays, with AdamW unless given an `optimizer`, whose own rate and decay then apply.

    `max_grad_norm=None` turns clipping off. An update happens at every `grad_accum_steps`-th micro-batch.

    Under an MPI launcher it is data parallel: all ranks start from rank 0's weights, and each gives its own part of
    every batch. With `shard_optimizer`, each keeps only its part of the optimizer's state.
    """

    def __init__(
        self,
        model_or_parameters: Any,
        loss_fn: Callable[..., Array] | None = None,
        *,
        lr: float | Schedule = 1e-3,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
        grad_accum_steps: int = 1,
        optimizer: Optimizer | None = None,
        shard_optimizer: bool = False,
    ) -> None:
        _check_settings(grad_accum_steps, max_grad_norm)
        if loss_fn is not None and not callable(loss_fn):
            raise DTypeError(f"loss_fn must be a function, not {loss_fn!r}. Give settings by name, as in lr=1e-3.")
        model = model_or_parameters
        parameters = model.parameters() if isinstance(model, Module) else model
        if not isinstance(parameters, Mapping):  # Groups, or pairs of a name and an array.
            parameters = as_groups(parameters)
            model = {name: array for group in parameters for name, array in group["params"].items()}
        self.model, self.loss_fn = model, loss_fn
        self._is_parallel = world.runs_collectives()
        self._is_sharded = bool(shard_optimizer) and self._is_parallel
        self.optimizer = AdamW(parameters, lr, weight_decay=weight_decay) if optimizer is None else optimizer
        self.max_grad_norm, self.grad_accum_steps = max_grad_norm, grad_accum_steps
        self._first_settings = self._settings()
        self._sums: Sums = {}
        self._micro_batches = 0
        self._unsure: tuple[Outcome, Sums, int] | None = None  # The last micro-batch, and the two above before it.
        self._captures: dict[str, Capture] = {}
        if self._is_parallel:
            self._take_first_ranks_weights()

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces anew: traces and captured passes are bound to this trainer's arrays."""
        self._settle()
        return vars(self) | {"_compiled": {}, "_captures": {}}

    def _take_first_ranks_weights(self) -> None:
        held = self.model._persistent() if isinstance(self.model, Module) else self.model
        own = dict({id(array): (name, array) for name, array in held.items()}.values())  # A tied weight goes once.
        for name, first in in_buckets("broadcast", "the model", own):
            own[name]._value = first._value

    @property
    def loss_fn(self) -> Callable[..., Array] | None:
        return self._loss_fn

    @loss_fn.setter
    def loss_fn(self, loss_fn: Callable[..., Array] | None) -> None:
        self._loss_fn = loss_fn
        self._compiled: dict[tuple[bool, bool, bool], Compiled] = {}

    @property
    def optimizer(self) -> Optimizer:
        """It may hold only some of the model's parameters, each under its name in the model."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"optimizer is {optimizer!r}. Pass one such as optim.SGD(model.parameters(), lr=0.1).")
        check_optimizer(optimizer, self._parameters())
        if self._is_sharded:
            optimizer._shard()
        self._optimizer = optimizer

    @property
    def global_step(self) -> int:
        """The number of updates so far."""
        return self.optimizer.step_count

    @property
    def lr(self) -> float | Schedule:
        """The first group's rate, as in the metrics: a number, or a function of the number of updates so far.

        Setting it sets every group's, and compiles nothing.
        """
        return self.optimizer.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float | Schedule) -> None:
        optimizer = self.optimizer
        groups = optimizer._groups()
        first, *others = (optimizer._setting(group, "lr") for group in groups)
        if any(rate != first for rate in others):
            raise StateError(
                "the optimizer's groups have different rates, which one trainer.lr would erase. Set "
                "trainer.optimizer.param_groups[i]['lr'], or trainer.optimizer.lr for those with no rate of their own."
            )
        optimizer.lr = value
        for number, group in enumerate(groups):
            if "lr" in group:
                optimizer.param_groups[number]["lr"] = value

    def step(self, *batch: Any, weight: float | Array = 1) -> Metrics | None:
        """Takes one micro-batch, whose loss is `loss_fn(model, *batch)`. Gives `None` while accumulating."""
        if self.loss_fn is None:
            raise StateError("step needs a loss function. Pass loss_fn to Trainer, or give your gradients to apply.")
        return self._take(self.loss_fn, (self.model, *batch), weight)

    def apply(self, grads: Mapping[str, Any], loss: float | Array, weight: float | Array = 1) -> Metrics | None:
        """Takes one micro-batch's gradients, by parameter name, and its loss. Gives `None` while accumulating."""
        if not isinstance(grads, Mapping):
            raise DTypeError(f"apply needs a dict of gradients, not a {type(grads).__name__}. Pass what pg.grad gave.")
        parameters = dict(self._parameters().items())
        own = matched(parameters, grads)
        grads = {name: self._placed(grad) for name, grad in own.items() if grad is not None}
        if others := grads.keys() - parameters.keys():
            others -= self.optimizer._members().keys()
            if unknown := others - (self.model._state().keys() if isinstance(self.model, Module) else set()):
                raise ArgumentError(
                    f"apply: no parameter is named {sorted(unknown, key=str)[:3]}. Use the model's names, such as "
                    f"{list(parameters)[:3]}."
                )
            grads = {name: grad for name, grad in grads.items() if name not in others}  # Frozen: not in the norm.
        if self.grad_accum_steps > 1:  # The sums would broadcast it before the optimizer could refuse it.
            for name, parameter in parameters.items():
                if isinstance(grad := grads.get(name), Array) and grad.shape != parameter.shape:
                    raise ShapeError(f"the gradient of {name!r} has shape {grad.shape}, not {parameter.shape}.")
        return self._take(None, (self._scalar("loss", loss), grads), weight)

    def _parameters(self) -> Mapping[str, Array]:
        return self.model.parameters() if isinstance(self.model, Module) else self.model

    def _device(self) -> Device | None:
        return next((array.device for array in self._parameters().values()), None)

    def _placed(self, leaf: Any) -> Any:
        return asarray(leaf, device=self._device()) if is_foreign_array(type(leaf)) else leaf

    def _scalar(self, name: str, value: Any) -> Array:
        array = value if isinstance(value, Array) else asarray(value, float32, device=self._device())
        if array.shape:
            raise ShapeError(f"{name} must be a scalar, not of shape {array.shape}. Reduce it first.")
        return array

    def _take(self, loss_fn: Callable[..., Array] | None, given: tuple[Any, ...], weight: Any) -> Metrics | None:
        if not isinstance(weight, Array) and not is_below(weight, math.inf):
            raise ArgumentError(f"a micro-batch's weight must be a finite number of 0 or more, not {weight!r}.")
        self._settle()
        first, last = self._micro_batches == 0, self._micro_batches + 1 >= self.grad_accum_steps
        alone = first and last
        if active.tracer is not None and not alone:
            raise TraceError(
                "a Trainer that accumulates cannot run under compile, capture or check. It compiles its own step."
            )
        if (key := (first, last, loss_fn is None)) not in self._compiled:  # So that none looks like recompiling.
            self._compiled[key] = Compiled(functools.partial(micro_step, loss_fn), is_atomic=True)
        cancels = alone and not isinstance(weight, Array) and (weight == 1 if self._is_parallel else weight > 0)
        weight = None if cancels else self._scalar("weight", weight)
        optimizer = self.optimizer if last else None
        arguments = given, weight, self._sums, optimizer, self.max_grad_norm, self._is_parallel
        on_launch = None if alone else functools.partial(self._count_micro_batch, last)
        result = self._compiled[key].call(arguments, {}, self._device, on_launch)
        return self._metrics(*result) if last else None

    def _count_micro_batch(self, is_last: bool, result: Any, outcome: Outcome | None) -> None:
        if outcome is not None:
            self._unsure = outcome, self._sums, self._micro_batches
        self._sums, self._micro_batches = ({}, 0) if is_last else (self._sums | result, self._micro_batches + 1)

    def _settle(self) -> None:
        """Forgets the last micro-batch if it met an index out of range, or was stopped."""
        if self._unsure is not None:
            outcome, sums, count = self._unsure
            if outcome.has_failed():
                # Ranks must agree on which one is the last, so a bad one before that counts, with no weight.
                still_counts = self._is_parallel and self._micro_batches > count and not outcome.was_stopped
                self._sums, self._micro_batches = sums, count + still_counts
            self._unsure = None

    def _metrics(self, loss: Array, grad_norm: Array) -> Metrics:
        progress = self.optimizer._progress
        if active.tracer is None:
            return Metrics(progress.counts.steps, loss, progress.rate, grad_norm, progress.doubt)

        def count() -> np.ndarray:
            progress.settle(running.outcome)
            return np.array(progress.counts.steps, int64)

        # Inside the caller's own trace, Python numbers would stay at their first values.
        step = host_input(count, ArrayType((), int64), loss.device)
        rate = host_input(lambda: np.array(progress.true_rate(), float32), ArrayType((), float32), loss.device)
        return Metrics(Array(step), loss, Array(rate), grad_norm)

    @saving()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, the optimizer, any pending micro-batches and the random stream, as one safetensors file.

        Every rank calls it, and rank 0 writes. The file loads at any number of ranks, sharded or not.
        """
        world.barrier("Trainer.save")
        streams = np.stack(world.all_gather_object(random.get_state().numpy(), "Trainer.save"))
        state, failure = self._state() | {"trainer.random": streams}, None
        if world.rank() == 0:
            try:
                io.save(_file_at(path), state)
            except (Error, OSError) as error:
                failure = error
        if (message := world.broadcast_object(failure and str(failure), "Trainer.save")) is not None:
            raise failure or FileError(f"rank 0 could not save: {message}")

    def _state(self) -> dict[str, Array]:
        """What `save` writes, but for the ranks' random streams. Every rank calls it, and gets the same."""
        self._settle()
        model, sums = self._model_state(), self._sums
        if self._is_parallel:  # Buffers, such as running means, follow each rank's own batches.
            buffers = dict(self.model.named_buffers()) if isinstance(self.model, Module) else {}
            buffers = {name: x for name, x in buffers.items() if name in model}
            model |= dict(in_buckets("broadcast", "the model's buffers", buffers))
            sums = sums | dict(in_buckets("all_reduce", "pending micro-batches", sums))
        counts = {"format_version": FORMAT_VERSION, "micro_batches": self._micro_batches}
        header = {name: asarray(number, device="cpu") for name, number in counts.items()}
        # The others stay the program's to choose, as when it resumes on more ranks with fewer micro-batches.
        changed = {name: value for name, value in self._settings().items() if value != self._first_settings[name]}
        parts: dict[str, Mapping[str, Array]] = {
            "trainer": header | {"settings": as_json_array(changed)},
            "model": model,
            "optimizer": self.optimizer.state_dict(),
            "sums": sums,
        }
        return {f"{part}.{name}": x for part, arrays in parts.items() for name, x in arrays.items()}

    def _settings(self) -> dict[str, Any]:
        return {"grad_accum_steps": plain(self.grad_accum_steps), "max_grad_norm": plain(self.max_grad_norm)}

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores what `save` wrote, onto this trainer's device. An error changes nothing."""
        self._load_state(io.load(_file_at(path), "cpu"), os.fspath(path))

    def _load_state(self, arrays: Mapping[str, Array], path: str = "the saved state") -> None:
        """Every rank is given the same arrays. `path` names them in errors."""
        header = under("trainer.", arrays)
        if not {"format_version", "micro_batches"} <= header.keys():
            raise FileError(f"{path} was not written by Trainer.save. For weights, use load_state_dict(pg.load(path)).")
        if (version := int(header["format_version"])) > FORMAT_VERSION:
            raise FileError(f"{path} has format version {version}, which is newer than this release. Upgrade parigrad.")
        held = self.model._state() if isinstance(self.model, Module) else self.model
        before = [(array, array._value) for array in held.values()]
        try:
            settings, streams = self._saved_settings(header), header.get("random")
            if streams is not None and not (streams.dtype is uint32 and streams.shape[1:] == random.STATE_SHAPE):
                raise ArgumentError(f"its random streams are {streams._value.type}. Remove trainer.random from it.")
            self._load_model_state(under("model.", arrays))
            self.optimizer.load_state_dict(under("optimizer.", arrays))
        except Error as error:
            for array, node in before:
                array._value = node
            raise FileError(f"{path} does not fit this trainer: {error}") from None
        vars(self).update(settings)
        device = self._device()
        sums = {name: asarray(array, device=device) for name, array in under("sums.", arrays).items()}
        self._sums = sums if world.rank() == 0 else {name: zeros_like(x) for name, x in sums.items()}
        self._micro_batches, self._unsure = int(header["micro_batches"]), None
        if streams is not None:
            _restore_stream(streams.numpy())

    def _saved_settings(self, header: Mapping[str, Array]) -> dict[str, Any]:
        try:
            changed = from_json_array(header["settings"]) if "settings" in header else {}
            _check_settings(**self._settings() | changed)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"its settings are damaged ({error}). Remove trainer.settings from it.") from None
        return changed

    def _model_state(self) -> dict[str, Array]:
        if isinstance(self.model, Module):
            return self.model.state_dict()
        return {name: array.copy() for name, array in self.model.items()}

    def _load_model_state(self, state: dict[str, Array]) -> None:
        if isinstance(self.model, Module):
            self.model.load_state_dict(state)
            return
        own = dict(self.model.items())
        if odd := {(n, x.shape) for n, x in own.items()} ^ {(n, x.shape) for n, x in state.items()}:
            raise ArgumentError(f"names or shapes differ: {sorted(odd)[:4]}. Use the same parameters.")
        for name, array in own.items():
            array._value = asarray(state[name], array.dtype, device=array.device)._value

    def capture_forward(self, f: Callable[[], Any]) -> Any:
        """Runs `f()` and gives its result, whose arrays each `launch_forward` refreshes."""
        self._captures["forward"] = capture(f)
        return self._captures["forward"].result

    def capture_backward(self, f: Callable[[], Any]) -> Any:
        """Runs `f()` and gives its result, whose arrays each `launch_backward` refreshes."""
        self._captures["backward"] = capture(f)
        return self._captures["backward"].result

    def launch_forward(self) -> None:
        self._launch("forward")

    def launch_backward(self) -> None:
        self._launch("backward")

    def _launch(self, name: str) -> None:
        if name not in self._captures:
            raise StateError(f"no {name} pass is captured. Call capture_{name} first.")
        self._captures[name].replay()

    @property
    def graphs_captured(self) -> tuple[bool, bool]:
        """Whether a forward pass is held, and whether a backward one is."""
        return "forward" in self._captures, "backward" in self._captures

    def clear_graphs(self) -> None:
        self._captures.clear()


def _check_settings(grad_accum_steps: Any, max_grad_norm: Any) -> None:
    if not isinstance(grad_accum_steps, int | np.integer) or grad_accum_steps < 1:
        raise ArgumentError(f"grad_accum_steps must be a whole number of 1 or more, not {grad_accum_steps!r}.")
    if max_grad_norm not in (None, math.inf) and not (is_below(max_grad_norm, math.inf) and max_grad_norm):
        raise ArgumentError(f"max_grad_norm must be above 0, not {max_grad_norm!r}. For no clipping, pass None.")


def _restore_stream(streams: np.ndarray) -> None:
    """There is a row for each rank that saved. A further rank keeps its own stream, unless all ranks share one."""
    rank = world.rank()
    if world.world_size() > len(streams):
        present = world.all_gather_object(random.get_state().tolist(), "Trainer.load")
        rank = 0 if present.count(present[0]) == len(present) else rank
    if rank < len(streams):
        random.set_state(streams[rank])


def _file_at(path: str | os.PathLike[str]) -> Path:
    is_folder = os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep))
    return Path(path, "trainer.safetensors") if is_folder else Path(path)
