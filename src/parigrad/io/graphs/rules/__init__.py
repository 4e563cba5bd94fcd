"""The ops that a graph file can hold, and all that each demands of its operands and attributes.

The compiler trusts its nodes, so whatever passes these rules must be safe to run. Saved files depend on them too: an
op may be added, but no name, attribute or meaning may change.
"""

from parigrad.io.graphs.rules import algebra, arrays, loops
from parigrad.io.graphs.rules.base import RULES, Site, check_shape, require

__all__ = ["RULES", "Site", "algebra", "arrays", "check_shape", "loops", "require"]
