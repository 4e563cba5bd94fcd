"""One run of a model on a corpus: its steps, held-out loss, weights and sample."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parigrad import optim
from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.control import autocast
from parigrad.arrays.creation import asarray
from parigrad.arrays.indexing import take
from parigrad.backends import backend_for
from parigrad.core.devices import CPU, Device
from parigrad.core.errors import OutOfMemoryError, StateError
from parigrad.core.text import format_bytes
from parigrad.core.trees import Stateful
from parigrad.data.corpus import Corpus
from parigrad.distributed import world
from parigrad.models import GPT, RWKV7, GPTConfig, RWKV7Config, own_format
from parigrad.models.gpt import next_token_loss
from parigrad.nn import functional as F
from parigrad.tokenizers.base import ByteTokenizer, Tokenizer
from parigrad.training.job import Job
from parigrad.training.metrics import Metrics
from parigrad.training.model_folder import save_model
from parigrad.training.trainer import Trainer
from parigrad.transforms.compile import compile

_TIMED_STEPS = 20
_PROMPT_BYTES, _SAMPLE_BYTES = 32, 300
_PROMPT_TOKENS, SAMPLE_TOKENS = 12, 80
SAMPLE_TEMPERATURE = 0.8


class Divergence(StateError):
    pass


class StepReport(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens_per_second: float


class Run(Stateful):
    """Make and use it with `device` as the default device. Each rank takes its own rows of every batch."""

    def __init__(
        self, job: Job, corpus: Corpus, device: Device, model: Any, tokenizer: Tokenizer, shard_optimizer: bool
    ) -> None:
        self.job, self.corpus, self.device, self.model, self.tokenizer = job, corpus, device, model, tokenizer
        rank, ranks = world.rank(), world.world_size()
        self._rows = slice(job.batch * rank // ranks, job.batch * (rank + 1) // ranks)
        parameters = dict(self.model.named_parameters())
        decayed = {name: x for name, x in parameters.items() if x.ndim > 1 and name.endswith(".weight")}
        groups: list[dict[str, Any]] = [
            {"params": decayed},
            {"params": {name: x for name, x in parameters.items() if name not in decayed}, "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        # A quicker warm-up makes the loss spike, and then runs that differ only in rounding drift apart.
        warmup = min(max(job.steps // 10, 20), 1000)
        schedule = optim.cosine(job.lr, max(job.steps, warmup), warmup, job.lr / 10)
        optimizer = optim.AdamW(groups, schedule, betas=(0.9, 0.95), weight_decay=0.1)
        self.trainer = Trainer(self.model, self._loss, optimizer=optimizer, shard_optimizer=shard_optimizer)
        self._measure = compile(self._window_losses)

    def _loss(self, model: GPT | RWKV7, windows: Array) -> Array:
        with autocast(self.job.dtype):
            return next_token_loss(model, windows[:, :-1], windows[:, 1:])

    def _window_losses(self, windows: Array) -> Array:
        with autocast(self.job.dtype):
            logits = self.model(windows[:, :-1]).reshape(-1, self.model.vocabulary)
        losses = F.cross_entropy(logits.astype("float32"), windows[:, 1:].reshape(-1), reduction="none")
        return losses.reshape(len(windows), -1).mean(1)

    def _next_token(self, tokens: Array, position: Array) -> Array:
        with autocast(self.job.dtype):
            logits = self.model(tokens)[0]
        return random.categorical(take(logits, position, axis=0) / SAMPLE_TEMPERATURE)

    def steps(
        self, pauses: Callable[[int], bool], watched: Callable[[int], AbstractContextManager[Any]]
    ) -> Generator[tuple[StepReport, bool], None, None]:
        """Takes the steps that are left, each within `watched(step)`.

        `pauses(step)` is asked of each but the last. If it says so, the report comes with True, before the next begins.
        """
        job, tokens, first = self.job, self.job.batch * self.corpus.context, self.trainer.global_step + 1
        is_even = job.batch % world.world_size() == 0
        unread: deque[Metrics] = deque()
        times = deque([time.perf_counter()], maxlen=_TIMED_STEPS + 1)
        with closing(self.corpus.batches(job.batch, job.seed, range(first, job.steps + 1), self._rows)) as batches:
            for step, batch in enumerate(batches, first):
                with watched(step):
                    metrics = self.trainer.step(_uploaded(batch), weight=1 if is_even else len(batch))
                assert metrics is not None
                unread.append(metrics)
                is_paused = step < job.steps and pauses(step)
                # A GPU is read one step behind, so that it has work queued while the host waits.
                behind = 0 if self.device is CPU or is_paused or step in (first, job.steps) else 1
                while len(unread) > behind:
                    done = unread.popleft()
                    loss = self.finite("loss", done.loss, done.step)
                    grad_norm = self.finite("gradient norm", done.grad_norm, done.step)
                    times.append(time.perf_counter())
                    speed = tokens * (len(times) - 1) / (times[-1] - times[0])
                    if done.step == first:
                        times.popleft()  # It includes compiling.
                    yield StepReport(done.step, loss, done.lr, grad_norm, speed), is_paused and not unread

    def held_out_loss(self, max_windows: int | None = None) -> float:
        """Nats a token."""
        windows, size = self.corpus.held_out_windows()[:max_windows], self.job.batch
        rows = np.arange(-(-len(windows) // size) * size) % len(windows)  # Repeats fill the last batch's shape.
        measured = [self._measure(_uploaded(windows[batch[self._rows]])) for batch in rows.reshape(-1, size)]
        losses = np.concatenate(world.all_gather_object(np.stack([x.numpy() for x in measured])), axis=1)
        with np.errstate(invalid="ignore"):
            return self.finite("held-out loss", float(losses.reshape(-1)[: len(windows)].mean(dtype=np.float64)))

    def weights(self) -> dict[str, np.ndarray]:
        """As the saved model has them."""
        return {name: array.numpy() for name, array in self.model.state_dict().items()}

    def write(self, folder: Path, weights: dict[str, np.ndarray]) -> None:
        save_model(folder, self.model.config, weights, self.tokenizer, getattr(self.model, "generation_config", None))

    def finite(self, name: str, value: float, step: int | None = None) -> float:
        if not math.isfinite(value):
            step = step or self.trainer.global_step
            raise Divergence(f"training diverged: the {name} is {value} at step {step}, no longer finite.")
        return value

    def sample(self, max_seconds: float) -> str:
        """A little held-out text, and what the model writes after it."""
        if isinstance(self.tokenizer, ByteTokenizer):
            prompt, count = list(_byte_prompt(self.corpus)), _SAMPLE_BYTES
        else:
            prompt, count = self.tokenizer.encode(self._prompt(), add_special_tokens=False) or [0], SAMPLE_TOKENS
        tokens, context, deadline = list(prompt), self.corpus.context, math.inf
        next_token = compile(self._next_token)
        while len(tokens) < len(prompt) + count and time.monotonic() < deadline:
            # Always a whole context, so that it compiles once. No position sees the padding after it.
            recent = tokens[-context:]
            padded = np.pad(recent, (0, context - len(recent)))[None]
            tokens.append(next_token(_uploaded(padded), asarray([len(recent) - 1])).item())
            deadline = min(deadline, time.monotonic() + max_seconds)
        return self.tokenizer.decode(tokens)

    def _prompt(self) -> str:
        """Whole characters only, or the prompt's tokens would not be the text's."""
        return self.tokenizer.decode(self.corpus.held_out_start(_PROMPT_TOKENS)).strip("\ufffd") or "\n"


def _byte_prompt(corpus: Corpus) -> bytes:
    """A few whole characters of held-out text, from the start of a line if one is near."""
    head = corpus.held_out_start(1024).tobytes()
    start = head[:-_PROMPT_BYTES].find(b"\n") + 1
    return head[start : start + _PROMPT_BYTES].decode(errors="ignore").encode() or b"\n"


def _uploaded(tokens: np.ndarray) -> Array:
    return asarray(tokens.astype(np.int64))


def new_model(sizes: GPTConfig | RWKV7Config, job: Job, device: Device) -> GPT | RWKV7:
    """Refuses at once what cannot fit, since merely building a huge model's graph takes minutes."""
    rows = sizes.vocabulary + (sizes.context if isinstance(sizes, GPTConfig) else sizes.vocabulary)
    parameters = (12 * sizes.layers * sizes.width + rows) * sizes.width
    activations = job.batch // world.world_size() * sizes.context * (8 * sizes.layers * sizes.width + sizes.vocabulary)
    least = 12 * parameters + 2 * activations  # Weights and Adam's two moments; activations in bfloat16.
    check_memory(least, device, "Use a smaller --batch, --context, --width or --layers.")
    random.seed(job.seed)
    return own_format.build(sizes)


def check_memory(least: int, device: Device, cure: str) -> None:
    if (total := backend_for(device).total_bytes()) is not None and least > total:
        raise OutOfMemoryError(
            f"out of memory on {device}: this run needs over {format_bytes(least)}, and there is "
            f"{format_bytes(total)}. {cure}"
        )
