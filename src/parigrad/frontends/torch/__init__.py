"""The PyTorch front end, which is the only part of parigrad that imports torch."""
