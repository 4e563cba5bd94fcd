"""Ops by which transforms steer derivatives."""
