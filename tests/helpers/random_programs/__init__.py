"""Seeded random array programs. A move adds a few steps to a program `p`, from value `x`."""

from op_table import FULL


def seeds(first, count):
    return range(first, first + count * (5 if FULL else 1))
