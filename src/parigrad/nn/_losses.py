"""Losses as modules. Their weights are buffers: saved and moved with a model, and never trained."""

from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.creation import asarray
from parigrad.nn import functional as F
from parigrad.nn.module import Module


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction


class MSELoss(_Loss):
    def forward(self, prediction: Array, target: Any) -> Array:
        return F.mse_loss(prediction, target, self.reduction)


class L1Loss(_Loss):
    def forward(self, prediction: Array, target: Any) -> Array:
        return F.l1_loss(prediction, target, self.reduction)


class SmoothL1Loss(Module):
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, prediction: Array, target: Any) -> Array:
        return F.smooth_l1_loss(prediction, target, self.reduction, self.beta)


class HuberLoss(Module):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, prediction: Array, target: Any) -> Array:
        return F.huber_loss(prediction, target, self.reduction, self.delta)


class KLDivLoss(Module):
    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, log_probabilities: Array, target: Any) -> Array:
        return F.kl_div(log_probabilities, target, reduction=self.reduction, log_target=self.log_target)


class _WeightedLoss(Module):
    weight: Array | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        self.reduction = reduction
        self.register_buffer("weight", None if weight is None else asarray(weight))


class NLLLoss(_WeightedLoss):
    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, log_probabilities: Array, target: Any) -> Array:
        return F.nll_loss(
            log_probabilities, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, logits: Array, target: Any) -> Array:
        return F.cross_entropy(
            logits,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCELoss(_WeightedLoss):
    def forward(self, probabilities: Array, target: Any) -> Array:
        return F.binary_cross_entropy(probabilities, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    pos_weight: Array | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", None if pos_weight is None else asarray(pos_weight))

    def forward(self, logits: Array, target: Any) -> Array:
        return F.binary_cross_entropy_with_logits(
            logits, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _MarginLoss(Module):
    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        self.margin, self.reduction = margin, reduction


class MarginRankingLoss(_MarginLoss):
    def forward(self, x1: Array, x2: Array, target: Any) -> Array:
        return F.margin_ranking_loss(x1, x2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_MarginLoss):
    def forward(self, x1: Array, x2: Array, target: Any) -> Array:
        return F.cosine_embedding_loss(x1, x2, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(_MarginLoss):
    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False, *, reduction: str = "mean"
    ) -> None:
        super().__init__(margin, reduction=reduction)
        self.p, self.eps, self.swap = p, eps, swap

    def forward(self, anchor: Array, positive: Array, negative: Array) -> Array:
        return F.triplet_margin_loss(
            anchor, positive, negative, self.margin, self.p, self.eps, self.swap, reduction=self.reduction
        )
