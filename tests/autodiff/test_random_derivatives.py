"""The derivatives of smooth random programs match finite differences, and each other."""

import numpy as np
import pytest
from random_programs import seeds
from random_programs.smooth import SmoothProgram

import parigrad as pg

# Values below 30 carry errors of about 1e-14, which a difference divides by the step. Two exact methods differ by less.
STEP, DIFFERENCE_ERROR, ROUNDING_ERROR = 1e-7, 1e-6, 1e-10


class Problem:
    """A program as a function of its continuous inputs, with a direction for them and weights for its outputs."""

    def __init__(self, seed):
        self.program = SmoothProgram(seed)
        self.point = [self.program.values[place] for place in self.program.continuous]
        self.direction, self.weights = self.like(self.program.continuous), self.like(self.program.outputs)

    def like(self, places):
        values = [self.program.values[place] for place in places]
        return [np.asarray(self.program.draw_values(x.shape, x.dtype)) for x in values]

    def outputs(self, point, xp=pg):
        given = dict(enumerate(self.program.values)) | dict(zip(self.program.continuous, point, strict=True))
        values = self.program.run([xp.asarray(given[place]) for place in self.program.inputs], xp=xp)
        return [values[place] for place in self.program.outputs]

    def loss(self, point):
        return sum((x * pg.asarray(w)).sum() for x, w in zip(self.outputs(point), self.weights, strict=True))

    def moved(self, step):
        return [np.asarray(x + step * dx) for x, dx in zip(self.point, self.direction, strict=True)]

    def assert_close(self, actual, expected, error):
        np.testing.assert_allclose(np.asarray(actual), expected, error, error, err_msg=str(self.program))


def arrays(values):
    return [pg.asarray(x) for x in values]


def dot(xs, ys):
    return sum((np.asarray(x) * y).real.sum() for x, y in zip(xs, ys, strict=True))


@pytest.mark.parametrize("seed", seeds(0, 10))
def test_first_derivatives_match_finite_differences_in_numpy_and_each_other(seed, device):
    problem = Problem(seed)
    _, tangents = pg.jvp(problem.outputs, (arrays(problem.point),), (arrays(problem.direction),))
    gradient_of = pg.grad(pg.checkpoint(problem.loss) if seed % 3 == 0 else problem.loss)
    pg.eval(tangents, gradients := (pg.compile(gradient_of) if seed % 2 else gradient_of)(arrays(problem.point)))
    ends = [problem.outputs(problem.moved(step), np) for step in (STEP, -STEP)]
    for tangent, ahead, behind in zip(tangents, *ends, strict=True):
        problem.assert_close(tangent, (ahead - behind) / (2 * STEP), DIFFERENCE_ERROR)
    problem.assert_close(dot(gradients, problem.direction), dot(tangents, problem.weights), ROUNDING_ERROR)


@pytest.mark.parametrize("seed", seeds(10_000, 3))
def test_second_derivatives_match_finite_differences_of_batched_gradients(seed, device):
    problem = Problem(seed)
    _, tangents = pg.jvp(pg.grad(problem.loss), (arrays(problem.point),), (arrays(problem.direction),))
    ends = arrays(np.stack(pair) for pair in zip(problem.moved(STEP), problem.moved(-STEP), strict=True))
    pg.eval(tangents, gradients := pg.vmap(pg.grad(problem.loss))(ends))
    scale = max(np.abs(np.asarray(x)).max(initial=1) for x in gradients)  # A gradient, unlike a value, has no bound.
    for tangent, (ahead, behind) in zip(tangents, map(np.asarray, gradients), strict=True):
        problem.assert_close(np.asarray(tangent) / scale, (ahead - behind) / (2 * STEP * scale), DIFFERENCE_ERROR)
