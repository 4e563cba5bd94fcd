"""Layers as functions. Names and defaults are PyTorch's, with `axis` for `dim`."""

from typing import TYPE_CHECKING

from parigrad.core.lazy import lazy_attributes
from parigrad.nn.functional import (
    _activations,
    _attention,
    _dense,
    _losses,
    _norms,
    _transformer,
    _vectors,
)
from parigrad.nn.functional._activations import *
from parigrad.nn.functional._attention import *
from parigrad.nn.functional._dense import *
from parigrad.nn.functional._losses import *
from parigrad.nn.functional._norms import *
from parigrad.nn.functional._transformer import *
from parigrad.nn.functional._vectors import *

# Each module, and the public names that it defines. It is imported when one of them is first used.
_FAMILIES = {
    "_convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d fold unfold",
    "_experts": "grouped_matmul",
    "_grids": "affine_grid grid_sample",
    "_pooling": (
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d "
        "adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d"
    ),
    "_resampling": "interpolate pad pixel_shuffle pixel_unshuffle",
    "_rwkv": "channel_mix wkv7",
    "_sampling": "sample",
    "_state_space": "mamba2 selective_scan",
}

if TYPE_CHECKING:
    from parigrad.nn.functional._convolution import *
    from parigrad.nn.functional._experts import *
    from parigrad.nn.functional._grids import *
    from parigrad.nn.functional._pooling import *
    from parigrad.nn.functional._resampling import *
    from parigrad.nn.functional._rwkv import *
    from parigrad.nn.functional._sampling import *
    from parigrad.nn.functional._state_space import *
else:
    __getattr__ = lazy_attributes(__name__, _FAMILIES)

__all__: list[str] = []
__all__ += " ".join(_FAMILIES.values()).split()
__all__ += _activations.__all__
__all__ += _attention.__all__
__all__ += _dense.__all__
__all__ += _losses.__all__
__all__ += _norms.__all__
__all__ += _transformer.__all__
__all__ += _vectors.__all__


def __dir__() -> list[str]:
    return __all__
