"""The references for experts' products, with their error bounds."""

import numpy as np

from parigrad.bounds.bounded import Bounded, ErrorModel
from parigrad.bounds.references import reference_of
from parigrad.bounds.sums import product
from parigrad.ir.specs import Call
from parigrad.library.gathered_matmul.bounds import depth_of


@reference_of("outer_runs", part_of="grouped_matmul")
def _outer_runs(call: Call, model: ErrorModel, x: Bounded, y: Bounded, bounds: Bounded) -> list[Bounded]:
    def by_expert(*panels: np.ndarray) -> np.ndarray:
        left, right = (part.swapaxes(0, 1).reshape(part.shape[1], -1) for part in panels)
        return np.stack([left[a:b].T @ right[a:b] for a, b in zip(bounds.value[:-1], bounds.value[1:], strict=True)])

    return [product(x, y, call.results[0].dtype, model, np.diff(bounds.value)[:, None, None], by_expert)]


def _runs(order: Bounded, bounds: Bounded) -> list[np.ndarray]:
    return np.split(order.value, bounds.value[1:-1])


@reference_of("matmul_by_expert", part_of="grouped_matmul")
def _matmul(call: Call, model: ErrorModel, a: Bounded, b: Bounded, order: Bounded, bounds: Bounded) -> list[Bounded]:
    def by_expert(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        products = [x[rows] @ matrix for rows, matrix in zip(_runs(order, bounds), matrices, strict=True)]
        return np.concatenate(products)[np.argsort(order.value)]

    return [product(a, b, call.results[0].dtype, model, depth_of(call, a.value.shape[-1]), by_expert)]


@reference_of("outer_by_expert", part_of="grouped_matmul")
def _outer(call: Call, model: ErrorModel, a: Bounded, b: Bounded, order: Bounded, bounds: Bounded) -> list[Bounded]:
    def by_expert(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.stack([x[:, rows] @ y[rows] for rows in _runs(order, bounds)])

    depth = depth_of(call, np.diff(bounds.value)[:, None, None])
    return [product(a, b, call.results[0].dtype, model, depth, by_expert)]
