"""parigrad: write a model once, then train and run it on a CPU or a GPU.

The public names are those in `__all__`, here and in `models`, `nn`, `nn.functional`, `optim` and `random`.
"""

from parigrad import models, nn, optim
from parigrad.arrays import Array, random
from parigrad.arrays.control import (
    async_eval,
    autocast,
    debug_print,
    default_device,
    devices,
    eval,
    is_available,
    matmul_precision,
    stats,
    synchronize,
)
from parigrad.arrays.creation import (
    arange,
    asarray,
    astype,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from parigrad.arrays.elementwise import (
    abs,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from parigrad.arrays.indexing import put_along_axis, scatter_add, scatter_add_along_axis, take, take_along_axis
from parigrad.arrays.linear_algebra import matmul, matrix_transpose
from parigrad.arrays.manipulation import (
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
    unstack,
)
from parigrad.arrays.reductions import all, any, argmax, argmin, logsumexp, max, mean, min, std, sum, var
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
    OutOfMemoryError,
    ShapeError,
    StateError,
    TraceError,
)
from parigrad.io import load, save
from parigrad.io.graphs import Executable, Graph, Session
from parigrad.training import Trainer
from parigrad.transforms.compile import Capture, capture, compile
from parigrad.transforms.derivatives import grad, value_and_grad, vjp
from parigrad.transforms.explain import explain

__version__ = "0.1.0"
inf, nan, pi, e, newaxis = float("inf"), float("nan"), 3.141592653589793, 2.718281828459045, None
array = asarray

__all__ = [
    "ArgumentError", "Array", "Capture", "DTypeError", "DeviceError", "Error", "Executable", "FileError", "Graph",
    "IndexingError", "OutOfMemoryError", "Session", "ShapeError", "StateError", "TraceError", "Trainer", "abs", "add",
    "all", "any", "arange", "argmax", "argmin", "array", "asarray", "astype", "async_eval", "autocast", "bfloat16",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool",
    "broadcast_arrays", "broadcast_to", "capture", "ceil", "clip", "compile", "concat", "cos", "debug_print",
    "default_device", "devices", "divide", "e", "empty", "empty_like", "equal", "erf", "eval", "exp", "expand_dims",
    "explain", "eye", "flip", "float16", "float32", "float64", "floor", "floor_divide", "full", "full_like", "grad",
    "greater", "greater_equal", "inf", "int16", "int32", "int64", "int8", "is_available", "isfinite", "isinf", "isnan",
    "less", "less_equal", "linspace", "load", "log", "log1p", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "matmul_precision", "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "models",
    "moveaxis", "multiply", "nan", "negative", "newaxis", "nn", "not_equal", "ones", "ones_like", "optim",
    "permute_dims", "pi", "pow", "put_along_axis", "random", "reciprocal", "remainder", "reshape", "round", "rsqrt",
    "save", "scatter_add", "scatter_add_along_axis", "sigmoid", "sign", "sin", "split", "sqrt", "square", "squeeze",
    "stack", "stats", "std", "stop_gradient", "subtract", "sum", "swapaxes", "synchronize", "take", "take_along_axis",
    "tanh", "transpose", "tril", "triu", "uint16", "uint32", "uint64", "uint8", "unstack", "value_and_grad", "var",
    "vjp", "where", "zeros", "zeros_like",
]  # fmt: skip


def __dir__() -> list[str]:
    """Python makes each imported subpackage an attribute. This keeps the internal ones out of completions."""
    return [*__all__, "__version__"]
