"""parigrad: write a model once, then train and run it on a CPU or a GPU.

The public names are those in `__all__`, here and in `distributed`, `fft`, `linalg`, `models`, `nn`,
`nn.functional`, `optim`, `random`, `testing` and `tree`.
"""

import sys as _sys
import typing as _typing

from parigrad.core.version import __version__ as __version__  # First, since it notes when the import began.

# isort: split
from parigrad.arrays import Array, fft, linalg, random
from parigrad.arrays import contraction as _contraction
from parigrad.arrays import conveniences as _conveniences
from parigrad.arrays import coordinates as _coordinates
from parigrad.arrays import creation as _creation
from parigrad.arrays import cumulative as _cumulative
from parigrad.arrays import data_types as _data_types
from parigrad.arrays import diagonals as _diagonals
from parigrad.arrays import elementwise as _elementwise
from parigrad.arrays import indexing as _indexing
from parigrad.arrays import inspection as _inspection
from parigrad.arrays import interchange as _interchange
from parigrad.arrays import manipulation as _manipulation
from parigrad.arrays import matrix_products as _matrix_products
from parigrad.arrays import quantized as _quantized
from parigrad.arrays import reductions as _reductions
from parigrad.arrays import repetition as _repetition
from parigrad.arrays import signals as _signals
from parigrad.arrays import sorting as _sorting
from parigrad.arrays import statistics as _statistics
from parigrad.arrays.contraction import *
from parigrad.arrays.control import (
    async_eval,
    autocast,
    default_device,
    devices,
    eval,
    exact,
    is_available,
    matmul_precision,
    stats,
    synchronize,
)
from parigrad.arrays.conveniences import *
from parigrad.arrays.coordinates import *
from parigrad.arrays.creation import *
from parigrad.arrays.cumulative import *
from parigrad.arrays.data_types import *
from parigrad.arrays.diagonals import *
from parigrad.arrays.elementwise import *
from parigrad.arrays.indexing import *
from parigrad.arrays.inspection import *
from parigrad.arrays.interchange import *
from parigrad.arrays.manipulation import *
from parigrad.arrays.matrix_products import *
from parigrad.arrays.printing import debug_print
from parigrad.arrays.quantized import *
from parigrad.arrays.reductions import *
from parigrad.arrays.repetition import *
from parigrad.arrays.signals import *
from parigrad.arrays.sorting import *
from parigrad.arrays.statistics import *
from parigrad.core.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from parigrad.core.dtypes import bool_ as bool
from parigrad.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FileError,
    IndexingError,
    LostWriteError,
    OutOfMemoryError,
    ShapeError,
    SharingError,
    StateError,
    TraceError,
)
from parigrad.core.launcher import is_launched as _is_launched
from parigrad.core.lazy import lazy_attributes as _lazy_attributes
from parigrad.transforms.capture import Capture, capture
from parigrad.transforms.checkpoint import checkpoint
from parigrad.transforms.compile import compile
from parigrad.transforms.control_flow import cond, while_loop
from parigrad.transforms.custom_vjp import custom_vjp
from parigrad.transforms.derivatives import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp
from parigrad.transforms.scan import scan
from parigrad.transforms.vmap import vmap

if _typing.TYPE_CHECKING:
    from parigrad import distributed, models, nn, optim, testing, tree
    from parigrad.data.loader import DataLoader
    from parigrad.frontends.onnx.module import from_onnx
    from parigrad.frontends.torch import from_torch
    from parigrad.io import load, save
    from parigrad.io.graphs import Executable, Graph, Session
    from parigrad.parity.check import check
    from parigrad.profiling.profile import Profile, profile
    from parigrad.training.trainer import Trainer
    from parigrad.transforms.explain import explain
else:
    __getattr__ = _lazy_attributes(
        __name__,
        dict.fromkeys(("distributed", "models", "nn", "optim", "testing", "tree"), "")
        | {
            "data.loader": "DataLoader",
            "frontends.torch": "from_torch",
            "frontends.onnx.module": "from_onnx",
            "io": "load save",
            "io.graphs": "Executable Graph Session",
            "parity.check": "check",
            "profiling.profile": "Profile profile",
            "training.trainer": "Trainer",
            "transforms.explain": "explain",
        },
    )

if _is_launched():  # For its exit handler: a rank that fails before it joins the others must still end the job.
    from parigrad.distributed import world as _world  # noqa: F401

inf, nan, pi, e, newaxis = float("inf"), float("nan"), 3.141592653589793, 2.718281828459045, None
array = asarray
# They live in `arrays`. This lets `from parigrad.linalg import solve` work, as it does in NumPy.
_sys.modules.update({"parigrad.fft": fft, "parigrad.linalg": linalg, "parigrad.random": random})

__all__ = [
    "ArgumentError", "Array", "Capture", "DTypeError", "DeviceError", "Error", "Executable", "FileError", "Graph",
    "IndexingError", "OutOfMemoryError", "Session", "ShapeError", "StateError", "TraceError", "Trainer", "array",
    "async_eval", "autocast", "bfloat16", "bool", "capture", "compile", "debug_print", "default_device", "devices", "e",
    "eval", "exact", "explain", "fft", "float16", "float32", "float64", "grad", "inf", "int16", "int32", "int64",
    "int8", "is_available", "linalg", "load", "matmul_precision", "models", "nan", "newaxis", "nn", "optim", "pi",
    "random", "save", "scan", "stats", "synchronize", "uint16", "uint32", "uint64", "uint8", "value_and_grad", "vjp",
    "DataLoader", "SharingError", "checkpoint", "custom_vjp", "hessian", "jacfwd", "jacrev", "jvp", "testing", "vmap",
    "check", "distributed", "Profile", "profile", "LostWriteError", "cond", "while_loop", "tree", "from_torch",
    "from_onnx",
]  # fmt: skip
__all__ += _contraction.__all__
__all__ += _conveniences.__all__
__all__ += _coordinates.__all__
__all__ += _creation.__all__
__all__ += _cumulative.__all__
__all__ += _data_types.__all__
__all__ += _diagonals.__all__
__all__ += _elementwise.__all__
__all__ += _indexing.__all__
__all__ += _inspection.__all__
__all__ += _interchange.__all__
__all__ += _matrix_products.__all__
__all__ += _manipulation.__all__
__all__ += _quantized.__all__
__all__ += _reductions.__all__
__all__ += _repetition.__all__
__all__ += _signals.__all__
__all__ += _sorting.__all__
__all__ += _statistics.__all__


def __dir__() -> list[str]:
    """Python makes each imported subpackage an attribute. This keeps the internal ones out of completions."""
    return [*__all__, "__version__"]
