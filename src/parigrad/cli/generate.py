"""`parigrad generate`."""

import sys
import time
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from parigrad.cli.display import Display
from parigrad.core.errors import ArgumentError
from parigrad.core.text import printable
from parigrad.models import load
from parigrad.models.generation import Generation
from parigrad.models.generation_config import MAX_TOKENS, TEMPERATURE
from parigrad.models.sampling import checked

_SAMPLING = "Sampling"
_SHOWN_AS_IS = "\n\t\u200c\u200d"  # Persian, Indian scripts and emoji need the joiners.


class WeightPrecision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Quantization(StrEnum):
    q8_0 = "q8_0"
    q4_0 = "q4_0"


def _stop_texts(texts: list[str] | None) -> list[str] | None:
    if texts and "" in texts:
        raise typer.BadParameter("an empty text. Give the text that should end the answer.")
    return texts


def _sampling(name: str, meaning: str, default: float) -> Any:
    def check(value: float | None) -> float | None:
        try:
            return None if value is None else checked(name, value)
        except ArgumentError as error:
            raise typer.BadParameter(str(error).removeprefix(f"{name} cannot be ")) from None

    return Option(help=meaning, callback=check, show_default=f"the model's, or {default}", rich_help_panel=_SAMPLING)


def generate(
    source: Annotated[str, Argument(help="A name on the Hugging Face hub, a folder, or a GGUF file.")],
    prompt: Annotated[str, Argument(help="The question for a chat model, or else the text to continue.")],
    max_tokens: Annotated[
        int | None, Option(help="The most tokens to write.", min=0, show_default=f"the model's, or {MAX_TOKENS}")
    ] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May repeat.", callback=_stop_texts)] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N, webgpu or vulkan.", show_default="the best")] = None,
    dtype: Annotated[WeightPrecision | None, Option(help="Of weights and arithmetic.", show_default="float32")] = None,
    quantize: Annotated[Quantization | None, Option(help="Pack the weights as they load.")] = None,
    as_json: Annotated[bool, Option("--json", help="Write one JSON line, with the tokens and the speed.")] = False,
    temperature: Annotated[
        float | None, _sampling("temperature", "0 always takes the best token.", TEMPERATURE)
    ] = None,
    top_k: Annotated[int | None, _sampling("top_k", "Draw from so many best tokens; 0 is all.", 0)] = None,
    top_p: Annotated[float | None, _sampling("top_p", "Draw from the best that hold this probability.", 1)] = None,
    min_p: Annotated[float | None, _sampling("min_p", "The least probability, as a share of the best.", 0)] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("repetition_penalty", "Above 1, tokens already in the text get less likely.", 1)
    ] = None,
    ignores_config: Annotated[
        bool,
        Option("--ignore-generation-config", help="Use none of the model's own settings.", rich_help_panel=_SAMPLING),
    ] = False,
    seed: Annotated[
        int | None, Option(help="Makes the text repeat.", show_default="a new one", rich_help_panel=_SAMPLING)
    ] = None,
) -> None:
    """Answer a question or continue a text with a model, and show the text as it comes."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling["repetition_penalty"] = repetition_penalty
    model, tokenizer = load(source, device, dtype and dtype.value, quantize=quantize and quantize.value)
    start = time.perf_counter()
    config: dict[str, Any] | None = {} if ignores_config else None
    generation = Generation.configured(
        model, tokenizer, [prompt], max_tokens, config, seed, stop or (), raw, **sampling
    )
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
    if row.finish_reason == "context":
        print(f"note: stopped because the model's context of {model.context} tokens is full.", file=sys.stderr)
    Display(as_json).record(
        {
            "text": "".join(pieces),
            "token_ids": row.tokens,
            "first_token_seconds": times[0] - start if times else 0.0,
            "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0,
            "prompt_tokens": len(row.prompt),
            "ending": row.finish_reason,
        }
    )
