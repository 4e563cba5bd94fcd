"""A quantized model on the CPU, against llama.cpp on the same files: making tokens, and reading a prompt."""

import statistics
import tempfile
import time
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np

import parigrad as pg
from benchmarks.contenders import llama_cpp
from benchmarks.results import OURS, Result
from benchmarks.rows.decode import decoder_and_prompt
from parigrad.models import load
from parigrad.models.decoder import Decoder, Sampling, capacity_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = "q8_0", "q4_0"
_TOKENS, _PROMPT = 128, 512
_CHECK = {"text_file": Path(__file__).parents[2] / "LICENSE", "context": 256, "chunks": 4}


def _seconds(decoder, prompt, tokens):
    """Like llama.cpp's own benchmark, a prompt ends with one token's logits, and tokens start from an empty cache."""
    ids = np.random.default_rng(0).integers(decoder.model.vocabulary, size=max(prompt, 1)).tolist()
    start = time.perf_counter()
    decoder.prefill([ids])
    deque(decoder.tokens(Sampling(), max(tokens, 1)), 0)
    return time.perf_counter() - start


def _measure(result, model, tokenizer, path, rounds, **sizes):
    """Without a `path`, parigrad runs alone."""
    runs = {OURS: partial(_seconds, Decoder(model, 1, capacity_for(model, sum(sizes.values()))), **sizes)}
    runs[OURS]()
    if path is not None:
        with pg.default_device("cpu"), pg.matmul_precision("int8"):
            ours = llama_cpp.our_perplexity(model, tokenizer, **_CHECK)
        result.check_agreement({OURS: ours, llama_cpp.NAME: llama_cpp.perplexity(path, **_CHECK)}, tolerance=0.01)
        for flash, name in (("off", llama_cpp.NAME), ("on", f"{llama_cpp.NAME} with flash attention")):
            runs[name] = partial(llama_cpp.seconds, path, **sizes, flash=flash)
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(run())
    result.figures |= {name: statistics.median(times) / max(sizes["tokens"], 1) for name, times in samples.items()}


def _run(workload, peers, source=MODEL, formats=FORMATS, rounds=5, **sizes):
    from huggingface_hub import snapshot_download

    with tempfile.TemporaryDirectory() as scratch:
        floats = None
        for format in formats:
            result, path = Result(f"{workload}, {Path(source).name} in {format.upper()}"), None
            if peers:
                with result.attempt(llama_cpp.NAME):
                    llama_cpp.checkout()
                    files = ["*.json", "*.txt", "*.safetensors"]
                    folder = source if Path(source).is_dir() else snapshot_download(source, allow_patterns=files)
                    floats = floats or llama_cpp.convert(folder, Path(scratch, "model.gguf"))
                    path = llama_cpp.quantize(floats, format)
            loaded = load(source, "cpu", quantize=format) if path is None else load(path, "cpu")
            _measure(result, *loaded, path, rounds, **sizes)
            yield result


def decode(peers, tokens=_TOKENS, **options):
    return _run(f"each of {tokens} tokens", peers, prompt=0, tokens=tokens, **options)


def prefill(peers, prompt=_PROMPT, **options):
    return _run(f"a prompt of {prompt} tokens", peers, prompt=prompt, tokens=0, **options)


def _decoders(source, formats, length):
    """Each has read a prompt, so that its cache is not empty, and comes with the precision that it runs in."""
    for format in formats:
        decoder, prompt = decoder_and_prompt(load(source, "cpu", quantize=format)[0], length)
        decoder.prefill([prompt])
        with pg.matmul_precision("int8"):
            yield f"{Path(source).name} in {format.upper()}", decoder, prompt


def decode_calls(source=MODEL, formats=FORMATS, tokens=_TOKENS):
    for name, decoder, _ in _decoders(source, formats, tokens):
        yield f"a token, {name}", partial(decoder.decode_token, sampling=Sampling())


def prefill_calls(source=MODEL, formats=FORMATS, prompt=_PROMPT):
    for name, decoder, ids in _decoders(source, formats, prompt):
        chunk = ids[: decoder.chunk]
        arrays = pg.asarray([chunk], pg.int64, device="cpu"), pg.asarray([decoder.chunk], pg.int32, device="cpu")
        yield f"a chunk of a prompt, {name}", partial(decoder.prefill_chunk, *arrays)
