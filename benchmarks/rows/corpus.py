"""The peak memory of a whole `parigrad train`, from encoding to the sample, on a text and on one ten times as large."""

import gzip
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import command_in_process
from benchmarks.results import OURS, Result

# The model is tiny, so that the data's share shows. 64,000 windows touch nearly every 64 KiB of a gigabyte.
_JOB = ["--layers", "1", "--width", "16", "--heads", "1", "--context", "8", "--batch", "64", "--steps", "1000"]
_MEGABYTE = 10**6


def _megabyte_of_words():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(2000)]
    lines = (" ".join(words[n] for n in row) + "\n" for row in rng.integers(len(words), size=(20_000, 12)))
    return "".join(lines)[:_MEGABYTE]


def _plain(folder, words, megabytes):
    with (path := folder / "text.txt").open("w") as file:
        file.writelines([words] * megabytes)
    return [str(path)]


def _compressed_lines(folder, words, megabytes):
    lines = "".join(json.dumps({"text": document}) + "\n" for document in _documents(words))
    with (path := folder / "text.jsonl.gz").open("wb") as file:
        file.writelines([gzip.compress(lines.encode())] * megabytes)
    return [str(path)]


def _parquet(folder, words, megabytes):
    import pyarrow.parquet

    table = pyarrow.concat_tables([pyarrow.table({"text": _documents(words)})] * megabytes)
    pyarrow.parquet.write_table(table, path := folder / "text.parquet", use_dictionary=False)
    return [str(path)]


def _documents(words):
    return [words[start : start + 2000] for start in range(0, len(words), 2000)]


def _tokenized(folder, words, megabytes):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([words], vocab_size=1024, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return [*_plain(folder, words, megabytes), "--tokenizer", str(folder / "tokenizer.json")]


_CASES = {
    "a text file": (_plain, 1000),
    "JSON lines in gzip": (_compressed_lines, 1000),
    "Parquet of one row group": (_parquet, 1000),
    "a text file through a BPE tokenizer": (_tokenized, 100),  # A gigabyte would take minutes.
}


def _peak_bytes(write, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["train", *write(Path(folder), megabytes=megabytes), *_JOB, "--device", "cpu", "--json"]
        return command_in_process([*arguments, "--out", str(Path(folder, "out"))], folder)["peak_bytes"]


def run(peers):
    words = _megabyte_of_words()
    for name, (write, megabytes) in _CASES.items():
        result = Result(f"peak host memory of training on {megabytes:,} MB: {name}", "bytes")
        for contender, size in (f"ours on {megabytes // 10} MB", megabytes // 10), (OURS, megabytes):
            with result.attempt(contender):
                result.figures[contender] = _peak_bytes(partial(write, words=words), size)
        yield result
