"""parigrad: write a model once, then train and run it on a CPU or a GPU.

The public names are those in `__all__`, here and in `nn`, `nn.functional`, `optim` and `random`.
"""

from parigrad import nn, optim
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
from parigrad.transforms.compile import Capture, capture, compile
from parigrad.transforms.derivatives import grad, value_and_grad, vjp
from parigrad.transforms.explain import explain

__version__ = "0.1.0"
inf, nan, pi, e, newaxis = float("inf"), float("nan"), 3.141592653589793, 2.718281828459045, None
