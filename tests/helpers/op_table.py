"""The share of the op table that the tests run."""

import os
import random

import parigrad as pg
from parigrad.parity.op_cases import (
    TOLERANCES,
    assert_matches,
    every_case,
    flushes_subnormals,
    forgive_flushing,
    is_subnormal,
)

__all__ = ["FULL", "TOLERANCES", "assert_matches", "cases", "flushes_subnormals", "forgive_flushing", "is_subnormal"]

FULL = os.environ.get("PARIGRAD_TEST_FULL") == "1"


def cases(keep=lambda case: True):
    """Every op with every sample in its first dtype and bfloat16; the other dtypes all, or a seeded share of them."""
    chosen = random.Random(0)
    return [
        case
        for case in every_case()
        if (chosen.random() < 0.2 or FULL or case.dtype in (case.op.dtypes[0], pg.bfloat16)) and keep(case)
    ]
