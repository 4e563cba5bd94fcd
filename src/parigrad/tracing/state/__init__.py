"""The Python state that a traced function reads: how it is found, and how a later call checks it."""
