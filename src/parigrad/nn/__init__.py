"""Modules and layers."""

from typing import TYPE_CHECKING

from parigrad.core.lazy import lazy_attributes
from parigrad.nn import functional, init
from parigrad.nn.containers import ModuleDict, ModuleList, Parameter, ParameterDict, ParameterList, Sequential
from parigrad.nn.layers import Embedding, Flatten, Identity, LayerNorm, Linear, RMSNorm, Unflatten
from parigrad.nn.module import Module

# Each module, and the public names that it defines. It is imported when one of them is first used.
_FAMILIES = {
    "_activations": (
        "CELU CosineSimilarity Dropout Dropout1d Dropout2d ELU GELU GLU Hardsigmoid Hardswish Hardtanh "
        "LeakyReLU LogSigmoid LogSoftmax Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Softsign "
        "Tanh"
    ),
    "_experts": "MixtureOfExperts",
    "_losses": (
        "BCELoss BCEWithLogitsLoss CosineEmbeddingLoss CrossEntropyLoss HuberLoss KLDivLoss L1Loss MSELoss "
        "MarginRankingLoss NLLLoss SmoothL1Loss TripletMarginLoss"
    ),
    "_norms": (
        "BatchNorm1d BatchNorm2d BatchNorm3d GroupNorm InstanceNorm1d InstanceNorm2d InstanceNorm3d LayerNorm2d"
    ),
    "_recurrent": "GRU LSTM RNN GRUCell LSTMCell RNNCell",
    "_transformer": (
        "MultiheadAttention TransformerDecoder TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer"
    ),
    "_vision": (
        "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d "
        "AvgPool1d AvgPool2d AvgPool3d Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Fold "
        "MaxPool1d MaxPool2d MaxPool3d PixelShuffle PixelUnshuffle Unfold Upsample"
    ),
}

if TYPE_CHECKING:
    from parigrad.nn._activations import *
    from parigrad.nn._experts import *
    from parigrad.nn._losses import *
    from parigrad.nn._norms import *
    from parigrad.nn._recurrent import *
    from parigrad.nn._transformer import *
    from parigrad.nn._vision import *
else:
    __getattr__ = lazy_attributes(__name__, _FAMILIES)

__all__ = [
    "Embedding", "Flatten", "Identity", "LayerNorm", "Linear", "Module", "ModuleDict", "ModuleList", "Parameter",
    "ParameterDict", "ParameterList", "RMSNorm", "Sequential", "Unflatten", "functional", "init",
]  # fmt: skip
__all__ += " ".join(_FAMILIES.values()).split()


def __dir__() -> list[str]:
    return __all__
