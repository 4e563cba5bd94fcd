"""The trainer, and the data and files of a training run."""

from parigrad.data.loader import DataLoader
from parigrad.training.metrics import Metrics
from parigrad.training.trainer import Trainer

__all__ = ["DataLoader", "Metrics", "Trainer"]
