"""Max pooling and its derivative on a GPU, where each thread takes a tile."""

from parigrad.library.impl import define_impl
from parigrad.library.max_pool.common import pool_tiles_kernel, unpool_tiles_kernel

define_impl("pool_tiles", "gpu", lambda call, gpu: pool_tiles_kernel(call, gpu.builder(call), 4))
define_impl("unpool_tiles", "gpu", lambda call, gpu: unpool_tiles_kernel(call, gpu.builder(call), 4))
