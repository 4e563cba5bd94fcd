"""Running sums, products and extremes, cut into kernels."""
