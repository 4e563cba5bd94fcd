"""Products of matrices that index arrays pick."""
