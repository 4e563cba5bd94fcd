"""Functions of functions: derivatives, `compile`, `capture` and `explain`."""
