"""Convolution, cut into kernels."""
