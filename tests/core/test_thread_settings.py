"""A thread's modes and open transforms end with their blocks, wherever Ctrl-C lands."""

import contextlib
import itertools
import sys

import pytest

import parigrad as pg
from parigrad.arrays.scopes import active
from parigrad.core.modes import modes


def changed_settings():
    return [name for own in (modes, active) for name, x in vars(own).items() if x is not getattr(type(own), name)]


def was_interrupted(work, place):
    """Raises at one of the places in `contextlib` where Python looks for a signal."""
    places = itertools.count()

    def press(frame, event, argument):
        is_in_contextlib = frame.f_code.co_filename == contextlib.__file__
        if is_in_contextlib and event in ("call", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    before = sys.getprofile()
    try:
        sys.setprofile(press)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(before)
    return False


@pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])
def test_ctrl_c_leaves_no_mode_set_and_no_transform_open(wrap):
    x, before = pg.asarray([1.0, 2.0], device="cpu"), changed_settings()

    def loss(x):
        with pg.autocast(pg.bfloat16), pg.autocast(None), pg.exact():
            return pg.vmap(lambda x: x * x)(x).sum()

    assert wrap(pg.grad(loss))(x).tolist() == [2, 4]
    for place in itertools.count():
        if not was_interrupted(lambda: wrap(pg.grad(loss))(x), place):
            break
        assert changed_settings() == before
    assert place > 20


def test_closing_a_generator_ends_the_block_that_it_is_in():
    def steps():
        with pg.autocast(None):
            yield

    with pg.autocast(pg.bfloat16):
        next(unfinished := steps())
        unfinished.close()
        assert modes.autocast is pg.bfloat16
    assert modes.autocast is None


def test_a_mode_can_decorate_a_function():
    is_exact = pg.exact()(lambda: modes.exact)
    assert (is_exact(), is_exact(), modes.exact) == (True, True, False)
