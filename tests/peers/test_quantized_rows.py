"""The rows of quantized models run on a tiny one. Nothing here judges a time."""

from functools import partial

import numpy as np
import pytest
from gguf_files import converted, metadata_of, write
from tiny_models import CONFIGS, tiny_model

from benchmarks import verify
from benchmarks.contenders import llama_cpp
from benchmarks.results import OURS
from benchmarks.rows import quantized


@pytest.fixture
def path(tmp_path):
    weights = {name: np.asarray(x) for name, x in tiny_model("llama").checkpoint().items()}
    return write(tmp_path / "tiny.gguf", "llama", metadata_of(CONFIGS["llama"]), converted(CONFIGS["llama"], weights))


def test_without_llama_cpp_a_row_gives_our_figure_and_says_what_is_missing(path, monkeypatch):
    monkeypatch.delenv(llama_cpp.VARIABLE, raising=False)
    options = {"source": path, "formats": ["q4_0"], "rounds": 1}
    alone, missing = *quantized.decode(False, 3, **options), *quantized.prefill(True, 20, **options)
    assert list(alone.figures) == list(missing.figures) == [OURS]
    assert not alone.problems and llama_cpp.VARIABLE in missing.problems[0]


@pytest.mark.parametrize("calls", [quantized.decode_calls, quantized.prefill_calls])
def test_the_kernels_of_a_row_pass_the_check(path, calls, monkeypatch, capsys):
    monkeypatch.setitem(verify.CALLS, "row", partial(calls, path, ["q4_0"], 64))
    assert verify.is_clean("row")
    assert "in Q4_0: <Report: No fault" in capsys.readouterr().out
