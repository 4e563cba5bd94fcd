"""The table from ATen's ops to ours, and the decompositions by which PyTorch reduces its other ops to these."""

from typing import Any

import torch

from parigrad.frontends.torch.aten import (  # noqa: F401  They fill the table.
    attention,
    backward,
    creation,
    elementwise,
    fourier,
    indexing,
    layers,
    linalg,
    pooling,
    random,
    reductions,
    sampling,
    scalars,
    segments,
    sorting,
    special,
    strides,
    views,
)
from parigrad.frontends.torch.aten.table import RULES, overloads, rule

__all__ = ["RULES", "decompositions"]

# Core ATen keeps these whole, but PyTorch can write them with ops that we have.
_ALSO_DECOMPOSED = """
    addmv addr logspace native_batch_norm
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d im2col col2im dist new_empty_strided _addmm_activation _batch_norm_no_update
    batch_norm_backward tril_indices triu_indices
"""


def decompositions() -> dict[Any, Any]:
    """PyTorch's own decompositions of the ops that have no rule, for `run_decompositions` or AOTAutograd."""
    rule("transformers::grouped_mm_fallback")(layers.grouped_mm)  # It exists only once that package has loaded it.
    rule("transformers::grouped_mm_fallback_backward")(layers.grouped_mm_backward)
    rule("prims::fma")(lambda a, b, c: a * b + c)  # Likewise. Compiled optimizers have it.
    known = torch._decomp.decomposition_table
    table = dict(torch.export.default_decompositions().materialize())
    table |= {op: known[op] for op in overloads(_ALSO_DECOMPOSED) if op in known} | sampling.UPSAMPLING
    return {op: decomposition for op, decomposition in table.items() if op not in RULES}
