"""The graph: its nodes, the record of an op, and closed graphs."""
