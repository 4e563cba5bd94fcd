"""llama.cpp's own tools, in the checkout that PARIGRAD_LLAMA_CPP names, and its measure of perplexity."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.core.host import thread_count

NAME = "llama.cpp"
VARIABLE = "PARIGRAD_LLAMA_CPP"
_MAX_SECONDS = 600


def checkout():
    if not (folder := os.environ.get(VARIABLE)):
        raise RuntimeError(f"set {VARIABLE} to a checkout of llama.cpp that is built in its folder 'build'")
    return Path(folder)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", timeout=_MAX_SECONDS)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} ended with code {done.returncode}: {done.stderr[-400:]}")
    return done


def _tool(name, *arguments):
    return _run(checkout() / "build" / "bin" / f"llama-{name}", *arguments)


def convert(folder, path, floats="f16"):
    _run(sys.executable, checkout() / "convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", floats)
    return path


def quantize(path, format, *options):
    _tool("quantize", *options, path, packed := path.with_stem(f"{path.stem}-{format}"), format.upper())
    return packed


def tokens(path, text):
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(_tool("tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable").stdout)


def seconds(path, prompt=0, tokens=0, flash="off"):
    """For one pass, after a warm-up."""
    sizes = "-p", prompt, "-n", tokens, "-t", thread_count(), "-fa", flash
    (report,) = json.loads(_tool("bench", "-m", path, *sizes, "-r", 1, "-o", "json").stdout)
    return report["avg_ns"] / 1e9


def perplexity(path, text_file, context, chunks):
    sizes = "-c", context, "--chunks", chunks, "-t", thread_count()
    done = _tool("perplexity", "-m", path, "-f", text_file, *sizes, "--no-escape")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def our_perplexity(model, tokenizer, text_file, context, chunks):
    """As llama.cpp defines it: the text is cut into chunks, and only the second half of each is scored."""
    tokens = np.array(tokenizer.encode(Path(text_file).read_text())[: context * chunks]).reshape(chunks, 1, context)
    start = tokenizer.encode("")
    tokens[..., : len(start)] = start
    loss = pg.compile(lambda x: F.cross_entropy(model(x)[0, context // 2 : -1], x[0, context // 2 + 1 :]))
    return float(np.exp(np.mean([float(loss(pg.asarray(chunk))) for chunk in tokens])))
