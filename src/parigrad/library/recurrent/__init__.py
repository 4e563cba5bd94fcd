"""One layer of an RNN, a GRU or an LSTM."""
