"""Runs ONNX's own node tests on numeric tensors, and counts those that pass, are refused or are wrong.

    python scripts/onnx_node_tests.py [--match REGEX] [--share 0.1] [--device cpu] [--verbose]

The installed `onnx` package generates the tests, and each is held to its own tolerance, as in ONNX's runner.
"""

import argparse
import collections
import random
import re
import sys
import warnings
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import parigrad as pg

OUTCOMES = (
    "passed",
    "refused",  # At load.
    "random",  # The test expects one draw of random numbers that have no seed.
    "rounded otherwise",  # It misses the test's tolerance, by at most the dtype's epsilon times the largest value.
    "failed",  # Any other error.
    "wrong",
)


def _is_numeric(value: Any) -> bool:
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING


def node_tests(share: float = 1.0) -> list[Any]:
    """Whether a test is in a share depends only on its name."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    numeric = (case for case in cases if all(map(_is_numeric, [*case.model.graph.input, *case.model.graph.output])))
    return [case for case in numeric if random.Random(case.name).random() < share]


def _values(x: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _difference(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> str:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":
        same = actual == expected
    else:
        rtol = max(rtol, 2**-6) if expected.dtype == pg.bfloat16 else rtol  # ONNX's runner allows these two ULP.
        same = np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)
    return "" if same.all() else f"{actual[~same][:4]} in place of {expected[~same][:4]}"


def _is_rounding(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or expected.dtype.kind in "biu":
        return False
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return not _difference(actual, expected, 0, float(pg.finfo(expected.dtype).eps) * float(largest))


def outcome(case: Any) -> tuple[str, str]:
    """One of `OUTCOMES`, and its reason."""
    try:
        model = pg.from_onnx(case.model)
    except pg.ArgumentError as refusal:
        return "refused", "; ".join(line.strip().split(", in ")[0] for line in str(refusal).splitlines()[1:-1])
    except Exception as error:
        return "failed", repr(error)
    is_random, worst = any(re.match("Random|Bernoulli", node.op_type) for node in case.model.graph.node), ("passed", "")
    for inputs, outputs in case.data_sets:
        try:
            results = [x.numpy() for x in model(*map(_values, inputs))]
        except Exception as error:
            return "failed", repr(error)
        for actual, expected in zip(results, map(_values, outputs), strict=True):
            if is_random and (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
                worst = "random", "only the shape and dtype can be compared"
            elif difference := _difference(actual, expected, case.rtol, case.atol):
                if not _is_rounding(actual, expected):
                    return "wrong", difference
                worst = "rounded otherwise", difference
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", help="only the tests whose names match")
    parser.add_argument("--share", type=float, default=1.0, help="only a seeded share of the tests")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--verbose", action="store_true", help="also list those that are refused")
    options = parser.parse_args()
    counts = collections.Counter(dict.fromkeys(OUTCOMES, 0))
    with pg.default_device(options.device):
        for case in node_tests(options.share):
            if re.search(options.match, case.name):
                kind, detail = outcome(case)
                counts[kind] += 1
                if kind != "passed" and (kind != "refused" or options.verbose):
                    print(f"{kind} {case.name}: {detail}", flush=True)
    shares = ", ".join(f"{count} {kind} ({count / max(counts.total(), 1):.1%})" for kind, count in counts.items())
    print(f"onnx {onnx.__version__}, {counts.total()} tests: {shares}")
    return int(counts["failed"] + counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
