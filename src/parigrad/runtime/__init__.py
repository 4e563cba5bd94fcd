"""Evaluation: from lazy nodes to plans, and from plans to work in a device's queue."""
