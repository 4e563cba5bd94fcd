"""Prefix sums, products and extremes."""
