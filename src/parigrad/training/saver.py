"""Saves a run as a checkpoint and a model, and restores it from a checkpoint. Every rank calls it; rank 0 writes."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parigrad.arrays import random
from parigrad.arrays.control import async_eval
from parigrad.arrays.creation import asarray
from parigrad.core.errors import Error, FileError, StateError
from parigrad.data import text
from parigrad.distributed import world
from parigrad.training import checkpoints
from parigrad.training.checkpoints import Checkpoint
from parigrad.training.model_folder import weights_sha256
from parigrad.training.run import Divergence, Run

T = TypeVar("T")


def on_first_rank(work: Callable[[], T], shares: bool = True) -> Any:
    """The others wait, and then get its result or `None`. If it fails, its rank ends them all."""
    result = work() if world.rank() == 0 else None
    shared = world.broadcast_object(result if shares else None)
    return shared if shares else result


class Saver:
    def __init__(self, run: Run, folder: Path, start: Checkpoint | None) -> None:
        self.run, self.folder = run, folder
        self.step: int | None = None  # Of the last checkpoint.
        self.initial_loss: float | None = None  # On held-out text, before fine-tuning.
        self._last: Path | None = None
        self._text_version = text.VERSION if start is None else start.text_version
        # LoRA leaves the base model as it is, so a checkpoint holds only its hash.
        trained, held = run.model.parameters(), run.model.state_dict() if run.job.lora else {}
        frozen = {f"model.{name}": array for name, array in held.items() if name not in trained}
        self._frozen, digest = frozen, hashlib.sha256()
        for name in sorted(frozen):
            digest.update(frozen[name].numpy().tobytes())
        self._base = digest.hexdigest() if frozen else None
        if start is not None:
            self._restore(start)

    def _restore(self, start: Checkpoint) -> None:
        record, run = start.record, self.run
        if record["data"]["sha256"] != run.corpus.fingerprint:
            raise FileError(
                f"the text's tokens are not those that {start.path} was trained on ({record['data']['tokens']:,} "
                f"then, {len(run.corpus.tokens):,} now). Give the same text and tokenizer, or train on the new text "
                f"with --model {self.folder} and another --out."
            )
        if record["base_sha256"] != self._base:
            raise FileError(f"{run.job.model} is not the model that {start.path} adapts. Name that one with --model.")
        arrays = {name: asarray(values, device="cpu") for name, values in start.arrays().items()}
        run.trainer._load_state(self._frozen | arrays, str(start.path))
        random._stream.words = tuple(record["random"])
        self.step, self._last, self.initial_loss = start.step, start.path, record["initial_val_loss"]

    def save(self) -> str:
        """Gives the weights' SHA-256 on rank 0."""
        step, state = self.run.trainer.global_step, self.run.trainer._state()
        state = {name: array for name, array in state.items() if name not in self._frozen}
        async_eval(state)
        digest = on_first_rank(lambda: self._write({name: array.numpy() for name, array in state.items()}))
        self.step = step
        return digest

    def _write(self, state: dict[str, np.ndarray]) -> str:
        run, step = self.run, self.run.trainer.global_step
        weights = run.weights()
        for name, values in (weights | state).items():
            run.finite(f"largest value of {name}", float(np.maximum(values.max(initial=0), -values.min(initial=0))))
        if step != self.step:  # A run that had ended, or all but, was resumed.
            record = {
                "step": step,
                "job": replace(run.job, context=run.corpus.context).stored(),
                "data": {
                    "tokens": len(run.corpus.tokens),
                    "sha256": run.corpus.fingerprint,
                    "version": self._text_version,
                },
                "random": [int(word) for word in random._stream.words],
                "base_sha256": self._base,
                "initial_val_loss": self.initial_loss,
                "device": str(run.device),
                "ranks": world.world_size(),
            }
            with self._saying_what_is_kept():
                self._last = checkpoints.write(self.folder, record, state, keep=self._last)
            self.step = step
        with self._saying_what_is_kept():
            run.write(self.folder, weights)
        return weights_sha256(weights)

    def kept(self) -> str:
        return "No model was saved or overwritten." if self.step is None else f"{self.folder} keeps step {self.step}."

    @contextmanager
    def _saying_what_is_kept(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise FileError(f"{error} {self.kept()}") from None

    @contextmanager
    def explaining_divergence(self) -> Iterator[None]:
        try:
            yield
        except Divergence as error:
            raise StateError(f"{error} {self.kept()} Use an --lr below {self.run.job.lr:g}.") from None
