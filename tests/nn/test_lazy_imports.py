"""A program that builds and trains a model loads only the layers that it uses, and nothing that reads or generates."""

import subprocess
import sys

import pytest

import parigrad as pg


def output_of(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_a_model_and_an_optimizer_load_nothing_that_training_does_without():
    loaded = output_of(
        "import sys, parigrad\n"
        "from parigrad.models import GPT, GPTConfig\n"
        "parigrad.optim.AdamW(GPT(GPTConfig(1, 8, 1, 4, 4)).parameters())\n"
        "print(*(name for name in sys.modules if name.startswith('parigrad')))"
    )
    unwanted = "tokenizers", "io", "data", "training", "distributed.", "nn._", "nn.functional._convolution"
    assert not [name for name in loaded if name.removeprefix("parigrad.").startswith(unwanted)]
    models = {name.removeprefix("parigrad.models.") for name in loaded if name.startswith("parigrad.models.")}
    assert models == {"gpt", "kv_cache"}


def test_a_layer_that_is_first_used_under_compile_costs_no_second_trace():
    script = """
import parigrad as pg

@pg.compile
def f(x):
    print("traced")
    return pg.nn.ReLU()(pg.nn.functional.max_pool1d(x, 2))

for _ in range(3):
    result = f(pg.asarray([[[1.0, 2, -4, -3]]], device="cpu"))
print(result.ravel().tolist() == [2, 0])
"""
    assert output_of(script) == ["traced", "True"]


@pytest.mark.parametrize("package", [pg.nn, pg.nn.functional, pg.models, pg.distributed], ids=lambda x: x.__name__)
def test_every_public_name_is_found_and_no_other(package):
    assert all(getattr(package, name) is not None for name in dir(package))
    with pytest.raises(AttributeError, match="has no attribute 'Missing'"):
        _ = package.Missing
