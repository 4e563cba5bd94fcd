"""Elementwise functions. Operands broadcast and promote."""

from parigrad.arrays.elementwise import from_numpy, special, standard
from parigrad.arrays.elementwise.from_numpy import *
from parigrad.arrays.elementwise.special import *
from parigrad.arrays.elementwise.standard import *

__all__: list[str] = []
__all__ += standard.__all__
__all__ += from_numpy.__all__
__all__ += special.__all__
