"""The array functions under their public names. The tables import this as `pg`, since `parigrad` imports them."""

# ruff: noqa: F401, F403
from parigrad.arrays import Array, fft, linalg, random
from parigrad.arrays.contraction import *
from parigrad.arrays.control import autocast, default_device
from parigrad.arrays.conveniences import *
from parigrad.arrays.coordinates import *
from parigrad.arrays.creation import *
from parigrad.arrays.cumulative import *
from parigrad.arrays.data_types import *
from parigrad.arrays.diagonals import *
from parigrad.arrays.elementwise.from_numpy import *
from parigrad.arrays.elementwise.special import *
from parigrad.arrays.elementwise.standard import *
from parigrad.arrays.indexing import *
from parigrad.arrays.inspection import *
from parigrad.arrays.manipulation import *
from parigrad.arrays.matrix_products import *
from parigrad.arrays.reductions import *
from parigrad.arrays.repetition import *
from parigrad.arrays.sorting import *
from parigrad.arrays.statistics import *
from parigrad.core.dtypes import (
    bfloat16,
    bool_,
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
)  # fmt: skip
from parigrad.core.errors import ArgumentError, DTypeError, Error, ShapeError, StateError, TraceError
from parigrad.transforms.control_flow import cond, while_loop
from parigrad.transforms.custom_vjp import custom_vjp
from parigrad.transforms.derivatives import vjp
