"""Training data: from files to text, tokens and batches."""
