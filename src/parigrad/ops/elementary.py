"""The elementary functions."""
