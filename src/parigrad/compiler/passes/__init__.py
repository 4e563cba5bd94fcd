"""The passes, one to a file. `compiler/pipeline.py` gives their order."""
