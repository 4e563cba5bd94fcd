"""`parigrad train`."""

import math
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Argument, Option

from parigrad.arrays.control import default_device, exact
from parigrad.arrays.operands import chosen_device
from parigrad.backends import backend_for
from parigrad.backends.base import format_bytes
from parigrad.cli.display import Display, show_error
from parigrad.cli.options import nonempty_path, positive_count
from parigrad.core.node import check_exact_device
from parigrad.models import GPTConfig, RWKV7Config
from parigrad.training import model_folder
from parigrad.training.corpus import Corpus
from parigrad.training.run import Recipe, Run, default_lr
from parigrad.training.text import read_standard_library, read_text

_SIZE = "Model size (GPT-2's is 12 layers, width 768, 12 heads, context 1024)"
_PROMPT_BYTES, _SAMPLE_BYTES, _SAMPLE_SECONDS = 32, 300, 10


class Architecture(StrEnum):
    gpt = "gpt"
    rwkv7 = "rwkv7"


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def _seed(value: int) -> int:
    if not 0 <= value < 2**64:
        raise typer.BadParameter(f"{value}. Use a whole number from 0 to 2**64 - 1.")
    return value


def _rate(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value}. Use a finite number above 0, such as 0.001.")
    return value


def train(
    text: Annotated[
        list[Path] | None,
        Argument(
            help="Files or folders. With none, the source of Python's standard library.",
            parser=nonempty_path,
            metavar="TEXT...",
        ),
    ] = None,
    model: Annotated[Architecture, Option(help="The architecture.")] = Architecture.gpt,
    steps: Annotated[int, Option(help="Updates in all.", callback=positive_count)] = 400,
    batch: Annotated[int, Option(help="Windows of text in each step.", callback=positive_count)] = 16,
    lr: Annotated[
        float | None, Option(help="Peak learning rate.", callback=_rate, show_default="0.004, less when wider")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="the best")] = None,
    dtype: Annotated[Precision, Option(help="Of matmul and attention. Weights stay float32.")] = Precision.float32,
    seed: Annotated[int, Option(help="Decides the first weights, the batches and the sample.", callback=_seed)] = 0,
    out: Annotated[
        Path | None,
        Option(
            help="The folder to save to.", parser=nonempty_path, metavar="<path>", show_default="a new runs/MODEL-N"
        ),
    ] = None,
    save_every: Annotated[
        int | None, Option(help="Also save after every so many steps.", callback=positive_count)
    ] = None,
    is_exact: Annotated[bool, Option("--exact", help="Get the same bits on any CPU and any CUDA GPU.")] = False,
    as_json: Annotated[bool, Option("--json", help="Write JSON lines: one a step, then the result.")] = False,
    layers: Annotated[int, Option(help="Blocks.", callback=positive_count, rich_help_panel=_SIZE)] = GPTConfig.layers,
    width: Annotated[int, Option(help="Channels.", callback=positive_count, rich_help_panel=_SIZE)] = GPTConfig.width,
    heads: Annotated[int, Option(help="Heads.", callback=positive_count, rich_help_panel=_SIZE)] = GPTConfig.heads,
    context: Annotated[
        int, Option(help="Bytes seen.", callback=positive_count, rich_help_panel=_SIZE)
    ] = GPTConfig.context,
) -> None:
    """Train a byte-level model on text, measure it on the last tenth, save it, and print a sample."""
    if width % heads:
        raise typer.BadParameter(f"{width}. Use a multiple of --heads, which is {heads}.", param_hint="'--width'")
    sizes = (GPTConfig if model is Architecture.gpt else RWKV7Config)(layers, width, heads, context)
    recipe = Recipe(sizes, steps, batch, lr or default_lr(width), dtype.value, seed)
    display, place = Display(as_json), chosen_device(device)
    if is_exact:
        check_exact_device(place)
    folder = model_folder.unused_folder(Path("runs"), model.value) if out is None else out
    mode = exact() if is_exact else nullcontext()
    # An absurd --lr overflows on the host too. It is reported once, as divergence.
    with model_folder.claimed(folder), default_device(place), mode, np.errstate(over="ignore"):
        corpus, notes = _read_corpus(text or [], folder, context)
        run = Run(recipe, corpus, folder, place)
        count = sum(array.size for array in run.model.parameters().values())
        display.note("device", f"{place} ({backend_for(place).description}), {dtype}{', exact' * is_exact}")
        for label, note in notes:
            display.note(label, note)
        display.note("model", f"{count:,} parameters: {layers} layers, width {width}, {heads} heads, context {context}")
        if model_folder.holds_model(folder):
            display.note("warning", f"saving will replace the model in {folder}")
        try:
            _train(run, display, save_every)
        except KeyboardInterrupt:
            show_error(f"interrupted. {run.what_is_saved()}")
            raise typer.Exit(130) from None


def _read_corpus(paths: list[Path], folder: Path, context: int) -> tuple[Corpus, list[tuple[str, str]]]:
    """The corpus, and notes about it."""
    own_files = [folder / model_folder.CONFIG, folder / model_folder.WEIGHTS]
    text = read_text(paths, leave_out=own_files) if paths else read_standard_library()
    summary = f"{format_bytes(len(text.data))} in {_files(text.files)}"
    summary += "" if paths else " of Python's standard library"
    summary += f"; skipped {_files(text.binary_files, 'binary ')}" if text.binary_files else ""
    notes = [("text", summary)]
    if odd := text.not_utf8:
        names = f"{odd[0]}{f' and {len(odd) - 1} more' if odd[1:] else ''}"
        notes.append(("warning", f"not UTF-8, so learned as raw bytes: {names}. For a readable sample, save as UTF-8."))
    return Corpus(np.frombuffer(text.data, np.uint8), context), notes


def _files(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}file{'s' * (count != 1)}"


def _train(run: Run, display: Display, save_every: int | None) -> None:
    with display.progress(run.recipe.steps) as show:
        for report in run.steps(save_every):
            display.record(report._asdict())
            show(report.step, f"loss {report.loss:.3f}  {report.tokens_per_second:,.0f} tokens/s")
    loss, bigram = run.held_out_loss(), run.corpus.bigram_loss(run.recipe.sizes.vocabulary)
    display.note("held out", f"loss {loss:.3f} nats a byte; a bigram model's is {bigram:.3f}")
    digest = run.save()
    display.note("saved", str(run.folder))
    prompt = _prompt(run.corpus)
    sample = (prompt + run.sample(prompt, _SAMPLE_BYTES, _SAMPLE_SECONDS)).decode(errors="replace")
    display.passage(sample)
    display.record(
        {"val_loss": loss, "bigram_loss": bigram, "weights_sha256": digest, "out": str(run.folder), "sample": sample}
    )


def _prompt(corpus: Corpus) -> bytes:
    """A few whole characters of held-out text, from the start of a line if one is near."""
    head = corpus.held_out[:1024].tobytes()
    start = head[:-_PROMPT_BYTES].find(b"\n") + 1
    return head[start : start + _PROMPT_BYTES].decode(errors="ignore").encode() or b"\n"
