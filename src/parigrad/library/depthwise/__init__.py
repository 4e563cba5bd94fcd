"""Convolutions with one or a few channels in a group, which are too thin for a matmul."""
