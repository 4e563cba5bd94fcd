"""The fast path of a compiled call: a Python function that is generated for one variant, once that is called often."""
