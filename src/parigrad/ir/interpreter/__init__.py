"""Runs a GPU kernel's IR in NumPy, to debug it without a GPU. Nothing in the package imports it."""
