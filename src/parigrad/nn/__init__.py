"""Modules and layers."""

from parigrad.nn import _activations, _experts, _losses, _norms, _recurrent, _transformer, _vision, functional, init
from parigrad.nn._activations import *
from parigrad.nn._experts import *
from parigrad.nn._losses import *
from parigrad.nn._norms import *
from parigrad.nn._recurrent import *
from parigrad.nn._transformer import *
from parigrad.nn._vision import *
from parigrad.nn.containers import ModuleDict, ModuleList, Parameter, ParameterDict, ParameterList, Sequential
from parigrad.nn.layers import Embedding, Flatten, Identity, LayerNorm, Linear, RMSNorm, Unflatten
from parigrad.nn.module import Module

__all__ = [
    "Embedding", "Flatten", "Identity", "LayerNorm", "Linear", "Module", "ModuleDict", "ModuleList", "Parameter",
    "ParameterDict", "ParameterList", "RMSNorm", "Sequential", "Unflatten", "functional", "init",
]  # fmt: skip
__all__ += _activations.__all__
__all__ += _experts.__all__
__all__ += _losses.__all__
__all__ += _norms.__all__
__all__ += _recurrent.__all__
__all__ += _transformer.__all__
__all__ += _vision.__all__


def __dir__() -> list[str]:
    return __all__
