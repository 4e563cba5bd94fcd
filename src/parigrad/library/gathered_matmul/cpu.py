"""The matmul template reads the indices that pick its matrices."""

from parigrad.library.impl import define_impl
from parigrad.library.matmul.cpu import matmul_kernel

define_impl("gathered_matmul", "cpu", matmul_kernel)
