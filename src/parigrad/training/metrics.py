"""What one update reports."""

from collections.abc import Iterator, Mapping
from typing import Any

from parigrad.arrays.array import Array
from parigrad.arrays.scopes import active
from parigrad.optim.progress import StepIfFailed


class Metrics(Mapping[str, Any]):
    """Numbers by attribute or by key. Only reading `loss` or `grad_norm` waits for the update."""

    def __init__(
        self, step: int | Array, loss: Array, lr: float | Array, grad_norm: Array, doubt: StepIfFailed | None = None
    ) -> None:
        self._values = {"step": step, "loss": loss, "lr": lr, "grad_norm": grad_norm}
        self._doubt = doubt

    def __reduce__(self) -> tuple[Any, ...]:
        return Metrics, (self["step"], self._values["loss"], self["lr"], self._values["grad_norm"])

    def __getitem__(self, name: str) -> Any:
        if name in ("step", "lr") and self._doubt is not None and self._doubt.earlier.has_failed():
            return getattr(self._doubt, name)
        value = self._values[name]
        return value.item() if isinstance(value, Array) and active.tracer is None else value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    @property
    def step(self) -> int:
        """The number of this update, from 1."""
        return self["step"]

    @property
    def loss(self) -> float:
        """The weighted mean of the micro-batches' losses."""
        return self["loss"]

    @property
    def lr(self) -> float:
        """The rate that this update used."""
        return self["lr"]

    @property
    def grad_norm(self) -> float:
        """The 2-norm of all gradients together, before clipping."""
        return self["grad_norm"]
