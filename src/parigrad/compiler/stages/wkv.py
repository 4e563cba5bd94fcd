"""RWKV-7's recurrence, cut into kernels."""
