"""Matrix factorizations, which LAPACK does on the host."""
