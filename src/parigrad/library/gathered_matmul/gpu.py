"""The matmul template reads the indices that pick its matrices."""

from parigrad.library.impl import define_impl
from parigrad.library.matmul.gpu import matmul_kernel

define_impl("gathered_matmul", "gpu", matmul_kernel)
