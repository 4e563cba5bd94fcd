"""Flash attention, and its split-KV form for decoding."""
