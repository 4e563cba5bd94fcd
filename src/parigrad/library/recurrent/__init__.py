"""One layer of an RNN, a GRU or an LSTM."""

from parigrad.library.recurrent import derivative  # Its rules must be known wherever the op is.

__all__ = ["derivative"]
