"""The programs in examples/ run on every device, and reach what they set out to."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_classifier_generalises(natively):
    assert example("classifier")["main"]() > 0.95


def test_the_custom_derivative_finds_the_hidden_weights(natively):
    assert example("custom_layer")["main"]() == 1


def test_per_example_gradients_expose_the_flipped_labels(natively):
    program = example("per_example_gradients")
    assert sorted(program["main"]()) == program["WRONG"]
