"""Sizes that are known only at run time. docs/architecture.md explains how they are used."""

from parigrad.core.sizes.assumptions import Assumptions, Conditions, Values, without_guards
from parigrad.core.sizes.evaluation import Evaluator, at, evaluator, has_sizes
from parigrad.core.sizes.inference import SizeMap, inferred
from parigrad.core.sizes.size import (
    Size,
    as_number,
    by_bit_length,
    common_divisor,
    constant_factor,
    divides,
    expect_at_least,
    hint,
    if_at_least,
    is_at_least,
    is_same,
    is_sized,
    maximum,
    minimum,
    oblivious,
    split_off,
    variable,
)

__all__ = [
    "Assumptions",
    "Conditions",
    "Evaluator",
    "Size",
    "SizeMap",
    "Values",
    "as_number",
    "at",
    "by_bit_length",
    "common_divisor",
    "constant_factor",
    "divides",
    "evaluator",
    "expect_at_least",
    "has_sizes",
    "hint",
    "if_at_least",
    "inferred",
    "is_at_least",
    "is_same",
    "is_sized",
    "maximum",
    "minimum",
    "oblivious",
    "split_off",
    "variable",
    "without_guards",
]
