"""What users get for their own tests: `assert_close`, and the `device` fixture."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn
from parigrad.testing import assert_close

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())


def complaint(actual, expected, **options):
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected, **options)
    return str(caught.value)


def test_trees_compare_across_devices_numpy_and_python(device):
    x = pg.asarray([1.0, 2.0]) / 3
    actual = {"a": (x, x.sum(), 2), "b": [x, None, "name"]}
    assert_close(actual, {"b": (x.to("cpu"), None, "name"), "a": [np.array([1, 2]) / 3, 1.0, np.int8(2)]})
    assert_close(x, [1 / 3, 2 / 3])
    assert "at ['a'][1]: 1 of 1 values differ" in complaint(actual, actual | {"a": (x, 1.001, 2)})


@pytest.mark.parametrize(
    "dtype, near, far",
    [
        (pg.float8_e5m2, 0.2, 0.4),
        (pg.bfloat16, 1e-2, 3e-2),
        (pg.float16, 9e-4, 2e-3),
        (pg.float32, 1e-6, 3e-6),
        (pg.complex64, 1e-6, 3e-6),
        (pg.float64, 9e-8, 2e-7),
    ],
)
def test_the_less_precise_dtype_sets_the_tolerance(dtype, near, far):
    x = np.array([1024]).astype(dtype)
    assert_close(x, np.array([1024 * (1 + near)]))
    assert_close([1024 * (1 + near)], x)
    complaint(x, np.array([1024 * (1 + far)]))
    complaint([1024 * (1 + far)], x)
    assert_close(x, [1024 * (1 + far)], rtol=2 * far)


def test_the_message_names_the_value_that_is_furthest_beyond_its_tolerance():
    message = complaint(np.float32([[1, 2, 3], [4, 0.5, 1010]]), [[1, 2, 3], [4, 0.25, 1000]], msg="layer 2")
    assert message == (
        "layer 2\n2 of 6 values differ (float32 against float64, rtol=1.3e-06, atol=1e-05). "
        "The worst at [1, 1] is 0.5 for 0.25, 0.25 apart where 1.03e-05 is allowed."
    )


def test_integers_are_exact_however_large():
    complaint(np.int64([2**62]), np.int64([2**62 + 1]))
    complaint(np.int64([2**62]), np.uint64([2**62 + 1]))
    complaint(np.uint8([0]), np.uint8([255]), atol=1)
    complaint(np.array([True]), np.array([False]))
    assert_close(np.uint8([3]), np.uint8([4]), atol=1)


def test_infinities_match_only_themselves_and_nan_only_on_request():
    assert_close(np.float32([np.inf, -np.inf]), [np.inf, -np.inf])
    for actual, expected in [(np.inf, -np.inf), (1.0, np.inf), (np.inf, 1.0), (np.nan, 1.0), (1.0, np.nan)]:
        complaint(actual, expected, equal_nan=True, atol=np.inf)
    assert "equal_nan=True" in complaint(np.nan, np.nan)
    assert_close(np.nan, np.nan, equal_nan=True)


@pytest.mark.parametrize(
    "actual, expected, words",
    [
        (np.zeros((2, 1)), np.zeros(2), "shape (2, 1), and expected has shape (2,)"),
        (np.zeros(0), 0.0, "shape (0,)"),
        ([1, 2], [1], "2 items"),
        ({"a": 1}, {"a": 1, "b": 1}, "only expected has the keys ['b']"),
        ([None], [0.0], "at [0]: actual is None"),
        (np.zeros(1), {"a": 0.0}, "expected is {'a': 0.0}"),
        (list(range(20)), [-1] * 20, "and 12 more"),
    ],
)
def test_structure_must_agree(actual, expected, words):
    assert words in complaint(actual, expected)


def test_dtypes_must_agree_only_on_request():
    assert "actual is float32, and expected is float64" in complaint(np.float32(1), np.float64(1), check_dtype=True)
    assert_close(np.float32(1), 1.0, check_dtype=True)


def test_modules_compare_by_their_state():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    assert "at ['weight']" in complaint(first, second)
    second.load_state_dict(first.state_dict())
    assert_close(first, second)
    assert_close(first.parameters(), second.state_dict())


def test_bad_arguments_are_errors_and_not_passes():
    for tolerance in (-1, float("nan"), "0.1"):
        with pytest.raises(pg.ArgumentError, match="rtol is"):
            assert_close(1.0, 1.0, rtol=tolerance)
    with pytest.raises(pg.DTypeError, match="cannot compare"):
        assert_close(*[iter([1])] * 2)


USERS_TESTS = """
import sys
import pytest

def test_nothing_is_imported_yet():
    assert "parigrad" not in sys.modules and "numpy" not in sys.modules

class TestOwnFixture:
    @pytest.fixture
    def device(self):
        return "mine"

    def test_own(self, device):
        assert device == "mine"

@pytest.mark.parametrize("device", ["given"])
def test_given(device):
    assert device == "given"

def test_ours(device):
    import parigrad as pg
    assert pg.zeros(2).device == device
"""


def test_the_plugin_gives_a_device_fixture_and_disturbs_nothing_else(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    (plugin,) = PROJECT["project"]["entry-points"]["pytest11"].values()
    assert f"src/{plugin}" in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    settings = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PARIGRAD_TEST_DEVICES": "cpu, cpu:7,cpu:8,cdua",
        "PARIGRAD_TEST_REQUIRE": "cpu:8",
    }
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", plugin]
    output = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True).stdout
    assert dict(re.findall(r"::(test_\S+) ([A-Z]{5,})", output)) == {
        "test_nothing_is_imported_yet": "PASSED",
        "test_own": "PASSED",
        "test_given[given]": "PASSED",
        "test_ours[cpu]": "PASSED",
        "test_ours[cpu:7]": "SKIPPED",
        "test_ours[cpu:8]": "ERROR",
        "test_ours[cdua]": "ERROR",
    }
