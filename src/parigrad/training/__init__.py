"""The trainer, and the loop and the files of a training run."""
