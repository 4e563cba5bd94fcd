"""For your own tests. The pytest fixture `device` comes with the package too, and needs no import."""

from parigrad.testing._closeness import assert_close

__all__ = ["assert_close"]
