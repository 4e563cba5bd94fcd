"""An argument has the effect that it has in NumPy and the Array API standard, or is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parigrad as pg
from parigrad import nn

CALLS = {
    "diff of order 0": lambda xp: xp.diff(xp.asarray([1, 4]), 0, prepend=[9], append=3),
    "sort's kind": lambda xp: xp.sort(xp.asarray([3, 1, 2]), 0, "heapsort"),
    "partition": lambda xp: xp.partition(xp.asarray([3, 1, 2]), [-3, 1]),
    "mean's dtype": lambda xp: xp.mean(xp.asarray([1, 2, 5]), dtype=xp.int32),
    "linspace's dtype": lambda xp: xp.linspace(xp.asarray(-3.0), 0, 3, dtype=xp.int32),
    "negative rcond": lambda xp: xp.linalg.lstsq(xp.diag(xp.asarray([2.0, 0.0])), xp.ones(2), -1)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_means_what_it_does_in_numpy(device, name):
    result, expected = CALLS[name](pg).numpy(), CALLS[name](np)
    assert (result.shape, result.dtype.kind) == (expected.shape, expected.dtype.kind)
    assert_allclose(result, expected)


REFUSED = {
    "a flag as argsort's kind": (lambda x: pg.argsort(x, 0, True), "descending=True"),
    "a flag as the method's kind": (lambda x: x.argsort(0, True), "descending=True"),
    "an unknown kind": (lambda x: pg.sort(x, kind="descending"), "descending=True"),
    "kth out of range": (lambda x: pg.partition(x, 2), "from -2 to 1"),
    "kth of floats": (lambda x: pg.argpartition(x, [0.5], None), "integers from -4 to 3"),
    "a flag as the axes": (lambda x: x.std(False), "by its name"),
    "a flag as the axis": (lambda x: pg.argmax(x, True), "by its name"),
    "a fill that the mode does not use": (lambda x: pg.pad(x, 1, "edge", constant_values=5), "mode='constant'"),
    "no dtype": (lambda x: pg.astype(x, None), "supported dtype"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_argument_that_could_have_no_effect_is_refused(name):
    call, cure = REFUSED[name]
    with pytest.raises(pg.Error, match=cure):
        call(pg.ones((2, 2)))


def test_rint_takes_no_decimals():
    with pytest.raises(TypeError):
        pg.rint(pg.ones(2), 1)


def test_copy_false_gives_the_array_itself(device):
    x = pg.ones(2)
    assert pg.asarray(x, copy=False) is x and pg.astype(x, pg.float32, copy=False) is x
    assert x.astype(pg.float32, copy=False) is x
    assert all(y is not x for y in (pg.asarray(x), pg.astype(x, pg.float32), pg.astype(x, pg.int8, copy=False)))


def test_linspace_between_arrays_goes_to_its_device(device):
    line = pg.linspace(pg.zeros((), device="cpu"), 1, 3, device=device)
    assert (line.device, line.tolist()) == (device, [0, 0.5, 1])


@pytest.mark.parametrize("layer", [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.CELU, nn.Hardtanh, nn.SiLU, nn.Dropout])
def test_an_inplace_layer_refuses_to_have_its_result_dropped(layer):
    x = pg.ones(2)
    with pytest.raises(pg.LostWriteError, match=r"test_arguments.py:\d+ drops the result .* Assign"):
        layer(inplace=True)(x)
    layer()(x)
    nn.Sequential(layer(inplace=True))(x)
    assert layer(inplace=True)(x).shape == (2,)


def test_put_along_axis_refuses_to_have_its_result_dropped():
    x = pg.zeros(2)
    with pytest.raises(pg.LostWriteError, match="Assign the result"):
        pg.put_along_axis(x, [0], 5, 0)
    assert pg.put_along_axis(x, [0], 5, 0).tolist() == [5, 0]
