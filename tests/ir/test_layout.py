"""Layouts visit the positions that NumPy's views of the same array visit."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_views import positions, random_shape, random_view

from parigrad.ir.layout import Layout

SEEDS = range(8)


def views(seed, count=150):
    generator = random.Random(seed)
    return [random_view(generator) for _ in range(count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_permuting_slicing_and_broadcasting_match_numpy(seed):
    for layout, view, _ in views(seed):
        assert_array_equal(positions(layout), view, strict=True)
        assert layout.size == view.size


@pytest.mark.parametrize("seed", SEEDS)
def test_runs_visit_the_same_positions_and_cannot_be_merged(seed):
    for layout, view, _ in views(seed):
        extents, strides = zip(*layout.runs(), strict=True) if layout.runs() else ((), ())
        merged = positions(Layout(extents, strides, layout.offset))
        assert_array_equal(merged.ravel(), view.ravel())
        assert 1 not in extents
        for axis in range(merged.ndim - 1):
            pair = merged[(0,) * axis][(..., *(0,) * (merged.ndim - axis - 2))]
            assert len(set(np.diff(pair.ravel()))) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_reshape_has_strides_exactly_when_numpy_needs_no_copy(seed):
    generator, outcomes = random.Random(seed), set()
    for layout, view, _ in views(seed):
        shape = random_shape(generator, view.size)
        reshaped, wanted = layout.reshaped(shape), view.reshape(shape)
        assert (reshaped is not None) == np.shares_memory(wanted, view)
        outcomes.add(reshaped is None)
        if reshaped is not None:
            assert_array_equal(positions(reshaped), wanted, strict=True)
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", SEEDS)
def test_whole_aligned_and_repeating_views_are_recognised(seed):
    outcomes = set()
    for layout, view, size in views(seed, 400):
        flat = view.ravel().tolist()
        is_aligned = flat == np.arange(size).repeat(math.ceil(view.size / size)).tolist()
        facts = flat == list(range(size)), is_aligned, len(set(flat)) < len(flat)
        assert (layout.is_whole(size), layout.is_aligned(size), layout.repeats) == facts
        outcomes.add(facts)
    assert len(outcomes) == 4
