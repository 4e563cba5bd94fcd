"""The kernel IR, the elementary functions, and the templates that turn a kernel spec into IR."""
