"""The loop that `scan` records."""
