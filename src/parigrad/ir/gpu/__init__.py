"""Generic templates for GPUs: a program is a thread block, in warps of 32, with shared memory."""
