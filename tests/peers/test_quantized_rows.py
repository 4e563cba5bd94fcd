"""The rows of quantized models run on a tiny one. Nothing here judges a time."""

import numpy as np
from gguf_files import converted, metadata_of, write
from tiny_models import CONFIGS, tiny_model

from benchmarks.contenders import llama_cpp
from benchmarks.results import OURS
from benchmarks.rows import quantized


def test_without_llama_cpp_a_row_gives_our_figure_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.delenv(llama_cpp.VARIABLE, raising=False)
    weights = {name: np.asarray(x) for name, x in tiny_model("llama").checkpoint().items()}
    path = write(tmp_path / "tiny.gguf", "llama", metadata_of(CONFIGS["llama"]), converted(CONFIGS["llama"], weights))
    options = {"source": path, "formats": ["q4_0"], "rounds": 1}
    alone, missing = *quantized.decode(False, 3, **options), *quantized.prefill(True, 20, **options)
    assert list(alone.figures) == list(missing.figures) == [OURS]
    assert not alone.problems and llama_cpp.VARIABLE in missing.problems[0]
