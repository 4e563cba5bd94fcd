"""Each back end runs one loaded plan at many sizes, with the bits of the fixed plans."""

from run_time_sizes import Sized
from simulated_gpu.backend import simulated_cuda

import parigrad as pg


def layer(x, w):
    return pg.tanh(x @ w) * x.shape[0], (x * 2).sum(1)


def layer_shapes(rows):
    return [(rows, 8), (8, 12)]


def test_a_layer(device):
    Sized(layer, layer_shapes, device).check((37,), (38,), (300,))


def test_a_layer_on_the_simulated_gpu():
    with simulated_cuda():
        Sized(layer, layer_shapes, "cuda").check((37,), (38,), (300,))
