"""Graphs for deployment: built from placeholders, kept in one file, and run on any device."""

from parigrad.io.graphs.graph import Graph
from parigrad.io.graphs.session import Executable, Session

__all__ = ["Executable", "Graph", "Session"]
