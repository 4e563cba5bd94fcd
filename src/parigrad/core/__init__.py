"""Dtypes, devices, the graph node, trees and errors."""
