"""Arrays and graphs in files."""

from parigrad.io.arrays import load, save

__all__ = ["load", "save"]
