"""Complex numbers, as pairs of real ones.

Cotangents follow JAX: that of `x + iy` is `dL/dx - i dL/dy`, so a holomorphic op's rule is its real one, with no
conjugate.
"""

from typing import Any

import numpy as np

from parigrad.core.dtypes import COMPLEXES, DType, complex128, complex_dtype, float32, float64, part_dtype
from parigrad.core.errors import ShapeError
from parigrad.core.shapes import Shape
from parigrad.graph.op import OPS, Node, Op, define_op
from parigrad.graph.samples import sample, values
from parigrad.graph.schema import COUNT, STRING, check_dtype, instance_of, tuple_of

_PART_DTYPES = (float32, float64)


def _pairs_reference(z: np.ndarray) -> np.ndarray:
    return np.stack([z.real, z.imag], -1)


def _from_pairs_reference(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).view(np.result_type(x, 1j))[..., 0]


def _complex_of_type(re: Node, im: Node) -> tuple[Shape, DType]:
    check_dtype("a complex number's part", re.dtype, _PART_DTYPES)
    check_dtype("a complex number's part", im.dtype, (re.dtype,))
    return re.shape, complex_dtype(re.dtype)


def _pairs_type(z: Node) -> tuple[Shape, DType]:
    check_dtype("pairs", z.dtype, COMPLEXES)
    return (*z.shape, 2), part_dtype(z.dtype)


def _from_pairs_type(x: Node) -> tuple[Shape, DType]:
    check_dtype("a complex number's part", x.dtype, _PART_DTYPES)
    if x.shape[-1:] != (2,):
        raise ShapeError(f"cannot read shape {x.shape} as complex numbers. Give it a last axis of 2.")
    return x.shape[:-1], complex_dtype(x.dtype)


COMPLEX_OF: Op = define_op(
    "complex_of",
    "elementwise",
    _complex_of_type,
    operands="re im",
    reference=lambda re, im: _from_pairs_reference(np.stack([re, im], -1)),
    vjp=lambda grad, out, re, im: (real(grad), -imag(grad)),
    dtypes=_PART_DTYPES,
    samples=[sample(values(3, 37), values(3, 37))],
)
REAL = define_op(
    "real",
    "elementwise",
    lambda z: (z.shape, part_dtype(z.dtype)),
    operands="z",
    check=lambda z: check_dtype("real", z.dtype, COMPLEXES),
    reference=np.real,
    vjp=lambda grad, out, z: (complex_of(grad, 0),),
    dtypes=COMPLEXES,
    samples=[sample(values(3, 37))],
)
IMAG = define_op(
    "imag",
    "elementwise",
    REAL.type_rule,
    operands="z",
    check=lambda z: check_dtype("imag", z.dtype, COMPLEXES),
    reference=np.imag,
    vjp=lambda grad, out, z: (complex_of(0, -grad),),
    dtypes=COMPLEXES,
    samples=REAL.samples,
)
PAIRS: Op = define_op(
    "pairs",
    "view",
    _pairs_type,
    operands="z",
    reference=_pairs_reference,
    vjp=lambda grad, out, z: (conj(from_pairs(grad)),),
    batch=lambda z: pairs(z),
    dtypes=COMPLEXES,
    samples=[sample(values(3, 37)), sample(values())],
)
FROM_PAIRS: Op = define_op(
    "from_pairs",
    "view",
    _from_pairs_type,
    operands="x",
    reference=_from_pairs_reference,
    vjp=lambda grad, out, x: (pairs(conj(grad)),),
    batch=lambda x: from_pairs(x),
    dtypes=_PART_DTYPES,
    samples=[sample(values(3, 5, 2)), sample(values(2))],
)


def complex_of(re: Node | float, im: Node | float) -> Node:
    return COMPLEX_OF(re, im)


def real(x: Node) -> Node:
    return REAL(x) if x.dtype in COMPLEXES else x


def imag(x: Node) -> Node:
    return IMAG(x) if x.dtype in COMPLEXES else x.filled(0)


def conj(x: Node) -> Node:
    return complex_of(real(x), -imag(x)) if x.dtype in COMPLEXES else x


def pairs(z: Node) -> Node:
    """The same memory as real numbers, with a last axis of 2."""
    return PAIRS(z)


def from_pairs(x: Node) -> Node:
    return FROM_PAIRS(x)


def _on_pairs_reference(*arrays: np.ndarray, op: str, attrs: Any, joined: tuple[int, ...], types: Any) -> Any:
    reference = OPS[op].reference
    assert reference is not None
    operands = [_from_pairs_reference(x) if number in joined else x for number, x in enumerate(arrays)]
    made = reference(*operands, **dict(attrs))
    results = [
        _pairs_reference(np.asarray(result, dtype)) if dtype in COMPLEXES else result
        for result, (_, dtype) in zip(made if isinstance(made, tuple) else [made], types, strict=True)
    ]
    return tuple(results) if isinstance(made, tuple) else results[0]


def stored_type(shape: Shape, dtype: DType) -> tuple[Shape, DType]:
    """The type that kernels see."""
    return ((*shape, 2), part_dtype(dtype)) if dtype in COMPLEXES else (shape, dtype)


def _on_pairs_type(*inputs: Node, op: str, attrs: Any, joined: tuple[int, ...], types: Any) -> Any:
    stored = [stored_type(*item) for item in types]
    return stored if len(stored) > 1 else stored[0]


# Only the compiler makes this: the host step of an op with no kernel, whose operands numbered `joined` are complex.
ON_PAIRS = define_op(
    "on_pairs",
    "opaque",
    _on_pairs_type,
    operands="values*",
    is_stored=False,
    attrs={"op": STRING, "attrs": instance_of(tuple), "joined": tuple_of(COUNT), "types": instance_of(tuple)},
    reference=_on_pairs_reference,
    dtypes=(float64,),
    samples=[sample(values(3, 2), smooth=False, op="negative", attrs=(), joined=(0,), types=(((3,), complex128),))],
)
