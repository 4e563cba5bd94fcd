"""Sorting, cut into kernels."""
