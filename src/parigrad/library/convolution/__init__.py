"""Convolution, as an implicit GEMM or direct sums."""
