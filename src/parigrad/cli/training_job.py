"""Carries out `parigrad train`: starts or resumes a run, shows it, and saves it. Rank 0 alone shows and writes."""

import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from parigrad.arrays.control import default_device, exact
from parigrad.arrays.operands import chosen_device
from parigrad.backends import backend_for
from parigrad.cli.display import Display
from parigrad.cli.step_printer import StepPrinter
from parigrad.cli.text_notes import EncodingProgress, describe_text
from parigrad.core.devices import Device
from parigrad.core.errors import ArgumentError, FileError
from parigrad.data.corpus import Corpus
from parigrad.data.text import VERSION as TEXT_VERSION
from parigrad.data.text import Text, read_standard_library, read_text
from parigrad.data.token_cache import encoded
from parigrad.distributed import world
from parigrad.graph.node import check_exact_device
from parigrad.models import load
from parigrad.profiling.profile import profile
from parigrad.tokenizers.base import ByteTokenizer
from parigrad.training import checkpoints, model_folder, run_folder
from parigrad.training.checkpoints import Checkpoint
from parigrad.training.job import ARCHITECTURES, Job
from parigrad.training.run import Run, StepReport, new_model
from parigrad.training.run_log import RunLog, require_tensorboard
from parigrad.training.saver import Saver, on_first_rank
from parigrad.training.stopping import Stopped, StopRequest
from parigrad.training.tokenizer_choice import chosen_tokenizer

_SAMPLE_SECONDS, _PROFILED_STEPS = 10, 10


@dataclass(frozen=True)
class RunFlags:
    """The flags that leave the job as it is, and that a checkpoint does not hold."""

    device: str | None
    out: Path | None
    save_every: int | None
    resume: bool
    overwrite: bool
    shard_optimizer: bool
    tensorboard: bool
    profile: bool
    as_json: bool


def run_job(given: Mapping[str, Any], flags: RunFlags) -> None:
    """`given` has the fields of the job that the command line set."""
    world.init()
    display, place = Display(flags.as_json, is_silent=world.rank() > 0), chosen_device(flags.device)
    if flags.tensorboard:
        require_tensorboard()
    with ExitStack() as stack:
        folder, start, job = on_first_rank(lambda: _opened(stack, given, flags, display))
        if job.batch < world.world_size():
            raise ArgumentError(
                f"--batch {job.batch} is for all {world.world_size()} ranks together, and leaves some with nothing. "
                f"Use {world.world_size()} or more."
            )
        if job.exact:
            check_exact_device(place)
        # An absurd --lr overflows on the host too. It is reported once, as divergence.
        with default_device(place), exact() if job.exact else nullcontext(), np.errstate(over="ignore"):
            text = _text(job, folder, TEXT_VERSION if start is None else start.text_version)
            if text.stored_bytes is None and world.world_size() > 1:  # Only one would get it, and the rest wait.
                raise ArgumentError("several ranks cannot read one pipe. Save the text as a file, and name that.")
            run, about = (_fine_tuning if job.is_fine_tuning else _new_run)(job, text, place, flags, display)
            if len(set(world.all_gather_object(run.corpus.fingerprint))) > 1:
                raise FileError("the ranks read different text. Give each the same files.")
            saver = Saver(run, folder, start)
            ranks = f", {world.world_size()} ranks" * (world.world_size() > 1)
            manner = f"{job.dtype}{', exact' * job.exact}{ranks}"
            display.note("device", f"{place} ({backend_for(place).description}), {manner}")
            describe_text(display, text, run.corpus, is_default=not job.text)
            display.note("model", about)
            if start is not None:
                display.note("resumed", f"at step {start.step}, from {start.path}")
            elif flags.resume:
                display.note("warning", f"{folder} has no checkpoint yet, so the run starts at step 1")
            elif model_folder.holds_model(folder):
                display.note("warning", f"saving will replace the model in {folder}")
            log = on_first_rank(lambda: _open_log(stack, saver, flags.tensorboard), shares=False)
            printer = stack.enter_context(closing(StepPrinter(request := StopRequest())))
            try:
                _train(run, saver, request, printer, log, flags, display)
            except KeyboardInterrupt as stop:
                number = stop.number if isinstance(stop, Stopped) else signal.SIGINT
                if not display.is_silent:
                    advice = " To go on, add --resume." * (saver.step is not None and saver.step < job.steps)
                    cause = "interrupted" if number == signal.SIGINT else "terminated"
                    printer.end_with_error(f"{cause}. {saver.kept()}{advice}", 128 + number)
                raise typer.Exit(128 + number) from None


def _opened(
    stack: ExitStack, given: Mapping[str, Any], flags: RunFlags, display: Display
) -> tuple[Path, Checkpoint | None, Job]:
    stem, folder = given.get("model", "gpt") if given.get("model", "gpt") in ARCHITECTURES else "tuned", flags.out
    if flags.resume and folder is None:
        folder = run_folder.latest(stem if "model" in given else None)
    folder = stack.enter_context(run_folder.claimed(folder, stem))
    start = checkpoints.newest(folder, partial(display.note, "warning")) if flags.resume else None
    job, changes = (Job.new(given), []) if start is None else Job.resumed(start.record["job"], given, start.path)
    if fault := job.fault():
        raise typer.BadParameter(fault[1], param_hint=f"'--{fault[0]}'")
    if start is not None and job.steps < start.step:
        raise ArgumentError(f"--steps is the total, and {start.path} is past {job.steps}. Use {start.step} or more.")
    run_folder.check_use(folder, job.saves_tokenizer, flags.resume, flags.overwrite)
    if changes:
        display.note("warning", f"changed {', '.join(changes)}, so the result will differ from an unbroken run's")
    return folder, start, job


def _text(job: Job, folder: Path, version: int) -> Text:
    if not job.text:
        return read_standard_library(version)
    own = [folder / name for name in (*model_folder.saved_files(job.saves_tokenizer), *run_folder.OWN_NAMES)]
    leave_out = [folder, *run_folder.chosen_by_runs(), *own]
    return read_text([Path(name) for name in job.text], leave_out, job.text_field, version, run_folder.made_by_a_run)


def _new_run(job: Job, text: Text, place: Device, flags: RunFlags, display: Display) -> tuple[Run, str]:
    tokenizer = chosen_tokenizer(job.tokenizer)
    # First, so that a model that cannot fit is refused before a long encoding.
    model = new_model(sizes := job.sizes(tokenizer.vocabulary), job, place)
    unit = "byte" if isinstance(tokenizer, ByteTokenizer) else "token"
    corpus = Corpus(encoded(text, tokenizer, EncodingProgress(display)), sizes.context, unit)
    run = Run(job, corpus, place, model, tokenizer, flags.shard_optimizer)
    shape = f"{sizes.layers} layers, width {sizes.width}, {sizes.heads} heads, context {sizes.context}"
    return run, f"{_trained(run):,} parameters: {shape}"


def _fine_tuning(job: Job, text: Text, place: Device, flags: RunFlags, display: Display) -> tuple[Run, str]:
    from parigrad.training.fine_tuning import FineTuning, tokenized

    model, tokenizer = load(job.model, place)
    corpus = tokenized(text, model, tokenizer, job.context, EncodingProgress(display))
    run = FineTuning(job, corpus, place, model, tokenizer, flags.shard_optimizer)
    trained = f"LoRA of rank {job.lora} trains {_trained(run):,} more" if job.lora else "all trained"
    return run, f"{job.model}, {run.size:,} parameters, {trained}; context {run.corpus.context}"


def _trained(run: Run) -> int:
    return sum(array.size for array in run.model.parameters().values())


def _open_log(stack: ExitStack, saver: Saver, tensorboard: bool) -> RunLog:
    def remove_if_empty() -> None:  # Or it would count as a run.
        with suppress(OSError):
            if not log.path.stat().st_size:
                log.path.unlink()

    log = RunLog(saver.folder, saver.step or 0, tensorboard)
    stack.callback(remove_if_empty)
    return stack.enter_context(log)


def _train(
    run: Run,
    saver: Saver,
    request: StopRequest,
    printer: StepPrinter,
    log: RunLog | None,
    flags: RunFlags,
    display: Display,
) -> None:
    def save() -> str:
        if log is not None:
            log.sync()
        return saver.save()

    with request.listening(), saver.explaining_divergence():
        request.is_patient = world.world_size() > 1  # Alone, it has nothing to lose before the first step ends.
        if run.job.is_fine_tuning and saver.initial_loss is None:
            saver.initial_loss = run.held_out_loss()
        _take_steps(run, saver.folder, save, request, printer, log, flags, display)
        loss = run.held_out_loss()
        digest = save()
    if request.number is not None:
        raise Stopped(request.number)
    if display.is_silent:
        return
    if saver.initial_loss is None:
        key, words, baseline = "bigram_loss", "a bigram model's is", run.corpus.bigram_loss(run.model.vocabulary)
    else:
        key, words, baseline = "initial_val_loss", "before, it was", saver.initial_loss
    assert log is not None
    display.curve(*log.losses())
    display.note("held out", f"loss {loss:.3f} nats a {run.corpus.unit}; {words} {baseline:.3f}")
    display.note("saved", str(saver.folder))
    display.passage(sample := run.sample(_SAMPLE_SECONDS))
    display.record(
        {"val_loss": loss, key: baseline, "weights_sha256": digest, "out": str(saver.folder), "sample": sample}
    )


def _take_steps(
    run: Run,
    folder: Path,
    save: Callable[[], str],
    request: StopRequest,
    printer: StepPrinter,
    log: RunLog | None,
    flags: RunFlags,
    display: Display,
) -> None:
    is_stopping, done = False, run.trainer.global_step
    # Not the first step, which pays for cold memory, unless it is the only one.
    profiled = range(min(done + 2, run.job.steps), run.job.steps + 1)[:_PROFILED_STEPS]
    kernels = profile() if flags.profile and not display.is_silent else None

    def pauses(step: int) -> bool:
        nonlocal is_stopping
        request.is_patient = True
        is_stopping = world.any_rank(request.number is not None)
        return is_stopping or (flags.save_every is not None and step % flags.save_every == 0)

    def watched(step: int) -> Any:
        return kernels if kernels is not None and step in profiled else nullcontext()

    def show_step(report: StepReport) -> None:
        display.record(report._asdict())
        show(report.step, f"loss {report.loss:.3f}  {report.tokens_per_second:,.0f} tokens/s")

    with display.progress(run.job.steps, done) as show, closing(run.steps(pauses, watched)) as steps:
        for report, is_paused in steps:
            if log is not None:
                log.write(report._asdict())
            if not display.is_silent:
                printer.call(show_step, report)
            if kernels is not None and report.step == profiled[-1]:
                kernels.write_trace(trace := folder / run_folder.TRACE)
                where = f"steps {profiled[0]} to {profiled[-1]}; Perfetto opens {trace}"
                printer.call(display.note, "profile", where)
                printer.call(display.table, str(kernels))
            if is_paused:
                run.held_out_loss(max_windows=run.job.batch)  # A step's own loss is from before its update.
                save()
                if is_stopping:
                    raise Stopped(request.number or signal.SIGTERM)
