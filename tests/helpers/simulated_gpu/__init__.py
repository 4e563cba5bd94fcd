"""A stand-in for an NVIDIA GPU with tensor cores, which runs the cuda back end's kernel IR in NumPy."""
