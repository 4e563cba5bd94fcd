"""Tells three spirals apart, with a DataLoader and a Trainer. PARIGRAD_DEVICE chooses the device."""

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(3, size=count), rng.uniform(0.3, 2, count)
    angle = 2 * radius + labels * (2 * np.pi / 3) + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32), labels


def main() -> float:
    pg.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    trainer = pg.Trainer(model, lambda m, points, labels: F.cross_entropy(m(points), labels), lr=0.02)
    loader = pg.DataLoader(spirals(1024, seed=0), batch_size=64, shuffle=True)
    for epoch in range(5):
        steps = [trainer.step(points, labels) for points, labels in loader]
        print(f"epoch {epoch}: loss {np.mean([step.loss for step in steps]):.3f}")

    points, labels = map(pg.asarray, spirals(256, seed=1))
    accuracy = (model.eval()(points).argmax(axis=1) == labels).mean().item()
    print(f"accuracy on new points: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
