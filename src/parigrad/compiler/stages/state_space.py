"""State-space scans, cut into kernels."""
