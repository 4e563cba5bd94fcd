"""`parigrad train`."""

import math
import os
from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from parigrad.arrays.control import default_device, exact
from parigrad.arrays.operands import chosen_device
from parigrad.backends import backend_for
from parigrad.cli.display import Display, show_error
from parigrad.cli.options import nonempty_path, positive_count
from parigrad.cli.text_notes import EncodingProgress, describe_text
from parigrad.core.devices import Device
from parigrad.core.node import check_exact_device
from parigrad.models import GPTConfig, RWKV7Config, load
from parigrad.models.tokenizer import ByteTokenizer
from parigrad.training import model_folder
from parigrad.training.corpus import Corpus
from parigrad.training.run import Recipe, Run, default_lr, new_model
from parigrad.training.text import Text, read_standard_library, read_text
from parigrad.training.token_cache import Report, encoded
from parigrad.training.tokenizer_choice import chosen_tokenizer

_SIZE = "Model size (GPT-2's is 12 layers, width 768, 12 heads, context 1024)"
_ARCHITECTURES: dict[str, type[GPTConfig | RWKV7Config]] = {"gpt": GPTConfig, "rwkv7": RWKV7Config}
_STEPS, _BATCH = 400, 16
_TUNING_STEPS, _TUNING_BATCH, _TUNING_LR, _LORA_LR = 100, 4, 5e-5, 1e-3
_SAMPLE_SECONDS = 10


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def _model(value: str) -> str:
    if value not in _ARCHITECTURES and "/" not in value and not os.path.exists(value):
        raise typer.BadParameter(
            f"{value!r}. Use gpt, rwkv7, a model's folder or GGUF file, or a hub name such as openai-community/gpt2."
        )
    return value


def _size(meaning: str, default: int) -> Any:
    return Option(help=meaning, callback=positive_count, rich_help_panel=_SIZE, show_default=str(default))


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
    model: Annotated[
        str, Option(help="gpt or rwkv7; or, to fine-tune, a hub name, a folder or a GGUF file.", callback=_model)
    ] = "gpt",
    tokenizer: Annotated[
        str | None,
        Option(help="Of a new model: a hub name, a folder or a tokenizer.json.", metavar="NAME", show_default="bytes"),
    ] = None,
    text_field: Annotated[
        str | None, Option(help="The field that holds the text in JSON lines.", metavar="NAME", show_default="text")
    ] = None,
    lora: Annotated[
        int | None,
        Option(
            help="Fine-tune only corrections of this rank, in less memory.", callback=positive_count, metavar="RANK"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(help="Updates in all.", callback=positive_count, show_default=f"{_STEPS}; fine-tuning {_TUNING_STEPS}"),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            help="Windows of text in each step.",
            callback=positive_count,
            show_default=f"{_BATCH}; fine-tuning {_TUNING_BATCH}",
        ),
    ] = None,
    lr: Annotated[
        float | None,
        Option(
            help="Peak learning rate.",
            callback=_rate,
            show_default=f"0.004, less when wider; fine-tuning {_TUNING_LR}; LoRA {_LORA_LR}",
        ),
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
    layers: Annotated[int | None, _size("Blocks.", GPTConfig.layers)] = None,
    width: Annotated[int | None, _size("Channels.", GPTConfig.width)] = None,
    heads: Annotated[int | None, _size("Heads.", GPTConfig.heads)] = None,
    context: Annotated[int | None, _size("Tokens seen at once.", GPTConfig.context)] = None,
) -> None:
    """Train a new model on text, or fine-tune a pretrained one. Measure it, save it, and print a sample."""
    sizes = _sizes(model, lora, {"layers": layers, "width": width, "heads": heads}, context)
    if sizes is None and tokenizer is not None:
        raise typer.BadParameter("a stored model has its own. Leave it out.", param_hint="'--tokenizer'")
    if text_field is not None and not text:
        raise typer.BadParameter("it is for JSON lines. Name a .jsonl file.", param_hint="'--text-field'")
    if sizes is None:
        usual = _TUNING_STEPS, _TUNING_BATCH, _LORA_LR if lora else _TUNING_LR
    else:
        usual = _STEPS, _BATCH, default_lr(sizes.width)
    recipe = Recipe(steps or usual[0], batch or usual[1], lr or usual[2], dtype.value, seed)
    display, place = Display(as_json), chosen_device(device)
    if is_exact:
        check_exact_device(place)
    folder = model_folder.unused_folder(Path("runs"), "tuned" if sizes is None else model) if out is None else out
    mode = exact() if is_exact else nullcontext()
    saves_tokenizer, report = sizes is None or tokenizer is not None, EncodingProgress(display)
    # An absurd --lr overflows on the host too. It is reported once, as divergence.
    with model_folder.claimed(folder, saves_tokenizer), default_device(place), mode, np.errstate(over="ignore"):
        own_files = [folder / name for name in model_folder.saved_files(saves_tokenizer)]
        given = read_text(text, [folder, *own_files], text_field) if text else read_standard_library()
        if sizes is None:
            run, about = _fine_tuning(recipe, given, folder, place, model, lora, context, report)
        else:
            run, about = _new_run(recipe, given, folder, place, sizes, tokenizer, report)
        display.note("device", f"{place} ({backend_for(place).description}), {dtype}{', exact' * is_exact}")
        describe_text(display, given, run.corpus, is_default=not text)
        display.note("model", about)
        if model_folder.holds_model(folder):
            display.note("warning", f"saving will replace the model in {folder}")
        try:
            _train(run, display, save_every, is_new=sizes is not None)
        except KeyboardInterrupt:
            show_error(f"interrupted. {run.what_is_saved()}")
            raise typer.Exit(130) from None


def _sizes(
    model: str, lora: int | None, shape: dict[str, int | None], context: int | None
) -> GPTConfig | RWKV7Config | None:
    """`None` for a stored model, which has its own."""
    given = {name: value for name, value in shape.items() if value is not None}
    if model not in _ARCHITECTURES:
        if given:
            raise typer.BadParameter("a stored model has its own size. Leave it out.", param_hint=f"'--{min(given)}'")
        return None
    if lora is not None:
        raise typer.BadParameter("it adapts a trained model. Name one with --model.", param_hint="'--lora'")
    width, heads = given.get("width", GPTConfig.width), given.get("heads", GPTConfig.heads)
    if width % heads:
        raise typer.BadParameter(f"{width}. Use a multiple of --heads, which is {heads}.", param_hint="'--width'")
    return _ARCHITECTURES[model](given.get("layers", GPTConfig.layers), width, heads, context or GPTConfig.context)


def _new_run(
    recipe: Recipe,
    text: Text,
    folder: Path,
    place: Device,
    sizes: GPTConfig | RWKV7Config,
    tokenizer_name: str | None,
    report: Report,
) -> tuple[Run, str]:
    tokenizer = chosen_tokenizer(tokenizer_name)
    # First, so that a model that cannot fit is refused before a long encoding.
    model = new_model(replace(sizes, vocabulary=tokenizer.vocabulary), recipe, place)
    unit = "byte" if isinstance(tokenizer, ByteTokenizer) else "token"
    run = Run(recipe, Corpus(encoded(text, tokenizer, report), sizes.context, unit), folder, place, model, tokenizer)
    shape = f"{sizes.layers} layers, width {sizes.width}, {sizes.heads} heads, context {sizes.context}"
    return run, f"{_trained(run):,} parameters: {shape}"


def _fine_tuning(
    recipe: Recipe,
    text: Text,
    folder: Path,
    place: Device,
    source: str,
    rank: int | None,
    context: int | None,
    report: Report,
) -> tuple[Run, str]:
    from parigrad.training.fine_tuning import FineTuning, tokenized

    model, tokenizer = load(source, place)
    corpus = tokenized(text, model, tokenizer, context, report)
    run = FineTuning(recipe, corpus, folder, place, model, tokenizer, rank)
    trained = f"LoRA of rank {rank} trains {_trained(run):,} more" if rank else "all trained"
    return run, f"{source}, {run.size:,} parameters, {trained}; context {run.corpus.context}"


def _trained(run: Run) -> int:
    return sum(array.size for array in run.model.parameters().values())


def _train(run: Run, display: Display, save_every: int | None, is_new: bool) -> None:
    with display.progress(run.recipe.steps) as show:
        before = None if is_new else run.held_out_loss()
        for report in run.steps(save_every):
            display.record(report._asdict())
            show(report.step, f"loss {report.loss:.3f}  {report.tokens_per_second:,.0f} tokens/s")
    loss = run.held_out_loss()
    if before is None:
        key, words, baseline = "bigram_loss", "a bigram model's is", run.corpus.bigram_loss(run.model.vocabulary)
    else:
        key, words, baseline = "initial_val_loss", "before, it was", before
    display.note("held out", f"loss {loss:.3f} nats a {run.corpus.unit}; {words} {baseline:.3f}")
    digest = run.save()
    display.note("saved", str(run.folder))
    display.passage(sample := run.sample(_SAMPLE_SECONDS))
    display.record(
        {"val_loss": loss, key: baseline, "weights_sha256": digest, "out": str(run.folder), "sample": sample}
    )
