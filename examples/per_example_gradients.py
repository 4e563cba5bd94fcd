"""Finds wrong labels by the size of each example's own gradient. vmap gives all those gradients in one pass."""

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

WRONG = [7, 42, 99]


def loss_of(model: nn.Module, x: pg.Array, y: pg.Array) -> pg.Array:
    return F.binary_cross_entropy_with_logits(model(x)[..., 0], y)


@pg.compile
def gradient_sizes(model: nn.Module, x: pg.Array, y: pg.Array) -> pg.Array:
    grads = pg.vmap(lambda point, label: pg.grad(loss_of)(model, point, label))(x, y)  # Each is [examples, ...].
    return pg.sqrt(sum(pg.square(grad).reshape(len(x), -1).sum(axis=1) for grad in grads.values()))


def main() -> list[int]:
    pg.random.seed(0)
    y = pg.random.bernoulli((128,)).astype(pg.float32)
    x = pg.random.normal((128, 8)) + (2 * y - 1)[:, None]
    y[WRONG] = 1 - y[WRONG]

    model = nn.Linear(8, 1)
    trainer = pg.Trainer(model, loss_of, lr=0.05)
    for _ in range(30):
        trainer.step(x, y)

    _, suspects = pg.topk(gradient_sizes(model, x, y), len(WRONG))
    print(f"the labels of {WRONG} were flipped; the largest gradients are those of {suspects.tolist()}")
    return suspects.tolist()


if __name__ == "__main__":
    main()
