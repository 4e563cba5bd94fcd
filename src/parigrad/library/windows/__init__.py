"""Sliding windows: unfold and fold."""
