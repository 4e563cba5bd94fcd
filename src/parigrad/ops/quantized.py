"""Block-quantized weights."""
