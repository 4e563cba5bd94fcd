"""`parigrad generate`."""

import sys
import time
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from parigrad.cli.display import Display
from parigrad.core.text import printable
from parigrad.models import load
from parigrad.models.generation import MAX_TOKENS, TEMPERATURE, Generation, checked_sampling

_SAMPLING = "Sampling"
_SHOWN_AS_IS = "\n\t\u200c\u200d"  # Persian, Indian scripts and emoji need the joiners.


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Packing(StrEnum):
    q8_0 = "q8_0"
    q4_0 = "q4_0"


def _stop_texts(texts: list[str] | None) -> list[str] | None:
    if texts and "" in texts:
        raise typer.BadParameter("an empty text. Give the text that should end the answer.")
    return texts


def _temperature(value: float) -> float:
    if not 0 <= value < float("inf"):
        raise typer.BadParameter(f"{value}. Use a finite number, or 0 for the best token.")
    return value


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        raise typer.BadParameter(f"{value}. Use a number from 0 to 1.")
    return value


def generate(
    source: Annotated[str, Argument(help="A name on the Hugging Face hub, a folder, or a GGUF file.")],
    prompt: Annotated[str, Argument(help="The question for a chat model, or else the text to continue.")],
    max_tokens: Annotated[int, Option(help="The most tokens to write.", min=0)] = MAX_TOKENS,
    stop: Annotated[list[str] | None, Option(help="End before this text. May repeat.", callback=_stop_texts)] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or webgpu.", show_default="the best")] = None,
    dtype: Annotated[Precision | None, Option(help="Of weights and arithmetic.", show_default="float32")] = None,
    quantize: Annotated[Packing | None, Option(help="Pack the weights as they load.")] = None,
    as_json: Annotated[bool, Option("--json", help="Write one JSON line, with the tokens and the speed.")] = False,
    temperature: Annotated[
        float, Option(help="0 always takes the best token.", callback=_temperature, rich_help_panel=_SAMPLING)
    ] = TEMPERATURE,
    top_k: Annotated[
        int, Option(help="Draw from so many best tokens; 0 is all.", min=0, rich_help_panel=_SAMPLING)
    ] = 0,
    top_p: Annotated[
        float, Option(help="Draw from the best that hold this probability.", callback=_share, rich_help_panel=_SAMPLING)
    ] = 1,
    seed: Annotated[
        int | None, Option(help="Makes the text repeat.", show_default="a new one", rich_help_panel=_SAMPLING)
    ] = None,
) -> None:
    """Answer a question or continue a text with a model, and show the text as it comes."""
    sampling = checked_sampling(temperature, top_k, top_p)
    model, tokenizer = load(source, device, dtype and dtype.value, quantize=quantize and quantize.value)
    start = time.perf_counter()
    generation = Generation(model, tokenizer, [prompt], max_tokens, sampling, seed, stop or (), raw)
    pieces, times = [], []
    try:
        for (piece,) in generation.steps():
            times.append(time.perf_counter())
            pieces.append(piece)
            if not as_json:
                print(printable(piece, keep=_SHOWN_AS_IS), end="", flush=True)
    finally:
        if pieces and not as_json:
            print(flush=True)
    (row,) = generation.rows
    if row.ending == "context":
        print(f"note: stopped because the model's context of {model.context} tokens is full.", file=sys.stderr)
    Display(as_json).record(
        {
            "text": "".join(pieces),
            "token_ids": row.tokens,
            "first_token_seconds": times[0] - start if times else 0.0,
            "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0,
            "prompt_tokens": len(row.prompt),
            "ending": row.ending,
        }
    )
