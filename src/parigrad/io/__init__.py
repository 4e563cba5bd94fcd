"""Arrays and graphs in files."""

from typing import TYPE_CHECKING

from parigrad.core.lazy import lazy_attributes

if TYPE_CHECKING:
    from parigrad.io.arrays import load, save
else:
    __getattr__ = lazy_attributes(__name__, {"arrays": "load save"})

__all__ = ["load", "save"]
