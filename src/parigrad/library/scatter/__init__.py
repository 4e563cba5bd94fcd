"""Scatter and scatter-add."""
