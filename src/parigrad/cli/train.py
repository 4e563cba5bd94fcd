"""The command line of `parigrad train`."""

import math
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from parigrad.cli.options import nonempty_path, positive_count
from parigrad.cli.training_job import RunFlags, run_job
from parigrad.models import GPTConfig
from parigrad.training.job import ARCHITECTURES, BATCH, LORA_LR, STEPS, TUNING_BATCH, TUNING_LR, TUNING_STEPS

_SIZE = "Model size (GPT-2's is 12 layers, width 768, 12 heads, context 1024)"


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def _model(value: str | None) -> str | None:
    if value is not None and value not in ARCHITECTURES and "/" not in value and not os.path.exists(value):
        raise typer.BadParameter(
            f"{value!r}. Use gpt, rwkv7, a model's folder or GGUF file, or a hub name such as openai-community/gpt2."
        )
    return value


def _size(meaning: str, default: int) -> Any:
    return Option(help=meaning, callback=positive_count, rich_help_panel=_SIZE, show_default=str(default))


def _seed(value: int | None) -> int | None:
    if value is not None and not 0 <= value < 2**64:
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
        str | None,
        Option(
            help="gpt or rwkv7; or, to fine-tune, a hub name, a folder or a GGUF file.",
            callback=_model,
            show_default="gpt",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(help="Of a new model: a hub name, a folder or a tokenizer.json.", metavar="NAME", show_default="bytes"),
    ] = None,
    text_field: Annotated[
        str | None, Option(help="The field or column that holds the text.", metavar="NAME", show_default="text")
    ] = None,
    lora: Annotated[
        int | None,
        Option(
            help="Fine-tune only corrections of this rank, in less memory.", callback=positive_count, metavar="RANK"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(help="Updates in all.", callback=positive_count, show_default=f"{STEPS}; fine-tuning {TUNING_STEPS}"),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            help="Windows of text in each step, for all ranks together.",
            callback=positive_count,
            show_default=f"{BATCH}; fine-tuning {TUNING_BATCH}",
        ),
    ] = None,
    lr: Annotated[
        float | None,
        Option(
            help="Peak learning rate.",
            callback=_rate,
            show_default=f"0.004, less when wider; fine-tuning {TUNING_LR}; LoRA {LORA_LR}",
        ),
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N, webgpu or vulkan.", show_default="the best")] = None,
    dtype: Annotated[
        Precision | None, Option(help="Of matmul and attention. Weights stay float32.", show_default="float32")
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="Decides the first weights, the batches and the sample.", callback=_seed, show_default="0"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            help="The folder to save to.", parser=nonempty_path, metavar="<path>", show_default="a new runs/MODEL-N"
        ),
    ] = None,
    save_every: Annotated[
        int | None, Option(help="Also save after every so many steps.", callback=positive_count)
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the newest checkpoint in --out, with its settings.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run that --out holds.")] = False,
    shard_optimizer: Annotated[
        bool, Option("--shard-optimizer", help="Divide the optimizer's state among MPI ranks.")
    ] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log the metrics for TensorBoard.")] = False,
    profile: Annotated[bool, Option("--profile", help="Time each kernel of a few steps, and save a trace.")] = False,
    is_exact: Annotated[bool, Option("--exact", help="Get the same bits on any CPU and any CUDA GPU.")] = False,
    as_json: Annotated[bool, Option("--json", help="Write JSON lines: one a step, then the result.")] = False,
    layers: Annotated[int | None, _size("Blocks.", GPTConfig.layers)] = None,
    width: Annotated[int | None, _size("Channels.", GPTConfig.width)] = None,
    heads: Annotated[int | None, _size("Heads.", GPTConfig.heads)] = None,
    context: Annotated[int | None, _size("Tokens seen at once.", GPTConfig.context)] = None,
) -> None:
    """Train a new model on text, or fine-tune a pretrained one. Measure it, save it, and print a sample."""
    if resume and overwrite:
        raise typer.BadParameter("--resume keeps the run that it would replace. Use one.", param_hint="'--overwrite'")
    given: dict[str, Any] = {
        "text": tuple(map(str, text)) if text else None,
        "text_field": text_field,
        "tokenizer": tokenizer,
    }
    given |= {"model": model, "lora": lora, "layers": layers, "width": width, "heads": heads, "context": context}
    given |= {"steps": steps, "batch": batch, "lr": lr, "seed": seed}
    given |= {"dtype": dtype and dtype.value, "exact": is_exact or None}
    flags = RunFlags(device, out, save_every, resume, overwrite, shard_optimizer, tensorboard, profile, as_json)
    run_job({name: value for name, value in given.items() if value is not None}, flags)
