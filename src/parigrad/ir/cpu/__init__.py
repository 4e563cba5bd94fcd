"""Generic templates for processors: a program is a call on one core, with explicit vectors."""
