"""An adaptive ODE solver, compiled whole. Each pendulum takes its own steps, and the solver has a gradient."""

from collections.abc import Callable

import parigrad as pg

State = tuple[pg.Array, pg.Array, pg.Array, pg.Array]


def solve(f: Callable[[pg.Array], pg.Array], start: pg.Array, end: float, tolerance: float = 1e-5) -> State:
    """Integrates y' = f(y) by the Bogacki-Shampine method. Gives the time reached, y, the next step and the count."""

    def attempt(state: State) -> State:
        t, y, h, count = state
        h = pg.minimum(h, end - t)
        k1 = f(y)
        k2 = f(y + h / 2 * k1)
        k3 = f(y + 3 * h / 4 * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = pg.stop_gradient(abs(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * f(new)) / 72).max() / tolerance)
        t, y = pg.cond(error <= 1, lambda: (t + h, new), lambda: (t, y))
        return t, y, h * pg.clip(0.9 * error ** (-1 / 3), 0.2, 5), count + 1

    return pg.while_loop(lambda state: state[0] < end, attempt, (0.0, start, 0.1, 0), max_steps=500)


def swing(angle: pg.Array) -> tuple[pg.Array, pg.Array]:
    """The angle of a pendulum five seconds after its release, and the number of steps that this took."""
    _, y, _, count = solve(lambda y: pg.stack([y[1], -pg.sin(y[0])]), pg.stack([angle, pg.zeros(())]), 5.0)
    return y[0], count


ANGLES = [0.1, 1.0, 3.0]


def main() -> tuple[list[float], list[float], list[int]]:
    (ends, counts), slopes = pg.compile(pg.vmap(pg.value_and_grad(swing, has_aux=True)))(pg.asarray(ANGLES))
    for angle, end, slope, count in zip(ANGLES, ends, slopes, counts, strict=True):
        print(f"from {angle} to {end:.4f} in {count} steps; d end / d start = {slope:.3f}")
    return ends.tolist(), slopes.tolist(), counts.tolist()


if __name__ == "__main__":
    main()
