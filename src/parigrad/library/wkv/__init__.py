"""RWKV-7's recurrence."""
