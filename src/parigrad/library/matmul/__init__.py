"""The matrix product (GEMM)."""
