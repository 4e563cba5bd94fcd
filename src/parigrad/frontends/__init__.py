"""Front ends: tables from the ops of PyTorch and ONNX to ours. They hold no kernels, and load on first use."""
