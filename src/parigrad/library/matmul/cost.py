"""A GEMM of [M, K] by [K, N] takes 2 M N K operations."""

from parigrad.library.cost import cost_rule, gemm_cost

cost_rule("matmul")(gemm_cost)
