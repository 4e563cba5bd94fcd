"""Compares arrays bit for bit."""

import numpy as np
from numpy.testing import assert_array_equal


def assert_same_bits(actual, expected):
    """Any NaN matches any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    with np.errstate(invalid="ignore"):
        numbers = expected == expected
        assert_array_equal(actual == actual, numbers)
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.view(f"u{actual.itemsize}")[numbers], expected.view(f"u{actual.itemsize}")[numbers])
