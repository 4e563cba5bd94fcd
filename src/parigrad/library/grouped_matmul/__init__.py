"""The grouped GEMM of a mixture of experts."""
