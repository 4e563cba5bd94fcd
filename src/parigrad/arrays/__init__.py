"""`Array` and the public functions, one file a family."""

from parigrad.arrays import methods as methods  # Completes `Array`.
from parigrad.arrays.array import Array

__all__ = ["Array"]
