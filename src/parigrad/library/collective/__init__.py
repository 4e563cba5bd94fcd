"""Collectives among ranks."""
