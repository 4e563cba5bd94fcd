"""A layer with its own derivative. Its weights act as -1, 0 or 1, and learn although rounding has no slope."""

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn, optim


@pg.custom_vjp
def ternary(weight: pg.Array) -> pg.Array:
    return pg.clip(pg.round(weight), -1, 1)


def ternary_forward(weight: pg.Array) -> tuple[pg.Array, pg.Array]:
    """The output, and what the backward rule needs."""
    return ternary(weight), weight


def ternary_backward(weight: pg.Array, grad: pg.Array) -> tuple[pg.Array]:
    """Passes the gradient straight through, except where it would push a weight ever farther out of range."""
    return (pg.where((abs(weight) > 1) & (weight * grad < 0), 0, grad),)


ternary.defvjp(ternary_forward, ternary_backward)


class TernaryLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        self.weight = pg.zeros((out_features, in_features))

    def forward(self, x: pg.Array) -> pg.Array:
        return F.linear(x, ternary(self.weight))


def main() -> float:
    pg.random.seed(0)
    hidden = pg.random.randint((4, 16), -1, 2).astype(pg.float32)
    layer = TernaryLinear(16, 4)
    optimizer = optim.SGD(layer.parameters(), lr=0.2)

    @pg.compile
    def step() -> pg.Array:
        x = pg.random.normal((128, 16))
        loss, grads = pg.value_and_grad(lambda m: F.mse_loss(m(x), F.linear(x, hidden)))(layer)
        optimizer.step(grads)
        return loss

    losses = [step() for _ in range(40)]
    found = (ternary(layer.weight) == hidden).mean().item()
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}; {found:.0%} of the hidden weights found")
    return found


if __name__ == "__main__":
    main()
