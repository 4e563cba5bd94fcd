"""Products with quantized weights, cut into kernels."""
