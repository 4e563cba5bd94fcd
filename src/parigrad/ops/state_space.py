"""The scans of state-space models."""
