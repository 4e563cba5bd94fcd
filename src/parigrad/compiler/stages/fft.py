"""Fourier transforms, cut into kernels."""
