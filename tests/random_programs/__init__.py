"""Seeded random array programs. A move adds a few steps to a program `p`, from value `x`."""
