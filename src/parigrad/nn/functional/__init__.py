"""Layers as functions. Names and defaults are PyTorch's, with `axis` for `dim`."""

from parigrad.nn.functional import (
    _activations,
    _attention,
    _convolution,
    _dense,
    _experts,
    _losses,
    _norms,
    _pooling,
    _resampling,
    _rwkv,
    _sampling,
    _state_space,
    _transformer,
    _vectors,
)
from parigrad.nn.functional._activations import *
from parigrad.nn.functional._attention import *
from parigrad.nn.functional._convolution import *
from parigrad.nn.functional._dense import *
from parigrad.nn.functional._experts import *
from parigrad.nn.functional._losses import *
from parigrad.nn.functional._norms import *
from parigrad.nn.functional._pooling import *
from parigrad.nn.functional._resampling import *
from parigrad.nn.functional._rwkv import *
from parigrad.nn.functional._sampling import *
from parigrad.nn.functional._state_space import *
from parigrad.nn.functional._transformer import *
from parigrad.nn.functional._vectors import *

__all__: list[str] = []
__all__ += _activations.__all__
__all__ += _attention.__all__
__all__ += _convolution.__all__
__all__ += _dense.__all__
__all__ += _experts.__all__
__all__ += _losses.__all__
__all__ += _norms.__all__
__all__ += _pooling.__all__
__all__ += _resampling.__all__
__all__ += _rwkv.__all__
__all__ += _sampling.__all__
__all__ += _state_space.__all__
__all__ += _transformer.__all__
__all__ += _vectors.__all__


def __dir__() -> list[str]:
    return __all__
