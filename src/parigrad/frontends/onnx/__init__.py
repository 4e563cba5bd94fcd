"""Runs ONNX models: `files` reads one, `loading` makes a `program` of its nodes, and `rules` gives their meanings."""
