"""The backward pass of norms, cut into kernels."""
