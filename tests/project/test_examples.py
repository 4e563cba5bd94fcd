"""The programs in examples/ run on every device, and reach what they set out to."""

import runpy
from pathlib import Path

import numpy as np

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


def test_the_ode_solver_agrees_with_small_fixed_steps(natively):
    def swung(angle, h=1e-3):
        speed = 0
        for _ in range(5000):
            angle = angle + h / 2 * speed
            speed = speed - h * np.sin(angle)
            angle = angle + h / 2 * speed
        return angle

    program = example("ode_solver")
    (ends, slopes, counts), angles = program["main"](), np.array(program["ANGLES"])
    np.testing.assert_allclose(ends, swung(angles), atol=2e-3)
    np.testing.assert_allclose(slopes, (swung(angles + 1e-6) - swung(angles - 1e-6)) / 2e-6, rtol=5e-3)
    assert counts[0] < counts[1] < 500


def test_the_beam_search_agrees_with_one_in_python(natively):
    program = example("beam_search")
    model, end, beams = program["bigrams"]().tolist(), program["END"], [(0.0, [program["START"]])]
    while beams[0][1][-1] != end:
        longer = [(s + p, [*x, token]) for s, x in beams if x[-1] != end for token, p in enumerate(model[x[-1]])]
        beams = sorted(longer + [(s, [*x, end]) for s, x in beams if x[-1] == end], reverse=True)[: program["WIDTH"]]
    tokens, score = program["main"]()
    assert tokens == beams[0][1] and 3 < len(tokens) < program["MAX_LENGTH"]
    assert abs(score - beams[0][0]) < 1e-4
