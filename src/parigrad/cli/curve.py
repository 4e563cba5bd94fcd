"""A small chart of the loss, for a terminal."""

from collections.abc import Sequence

import numpy as np

_ROWS = 10
_MIN_COLUMNS = 8
_BRAILLE = 0x2800
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # The dots of a Braille cell, from its top left.
_FINE, _PLAIN = tuple("│┤└─"), tuple("|++-")


def loss_curve(steps: Sequence[int], losses: Sequence[float], width: int, encoding: str | None) -> str:
    """Lines of at most `width` characters, if that leaves room for the labels. Empty if no loss is finite.

    Where several steps fall in one column, it shows their mean.
    """
    x, y = np.asarray(steps, np.float64), np.asarray(losses, np.float64)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if not y.size:
        return ""
    is_fine = _can_encode("".join(_FINE) + chr(_BRAILLE + 255), encoding)
    (down, across), (wall, tick, corner, floor) = (_DOT_BITS.shape, _FINE) if is_fine else ((1, 1), _PLAIN)
    first, last = int(x.min()), int(x.max())
    margin, needed = 0, len("loss")
    while margin < needed:  # The labels' width decides the columns, and their means decide the labels.
        margin = needed
        columns = max(width - margin - 2, _MIN_COLUMNS)
        heights = _column_means(x, y, columns * across)
        labels = _labels(heights.max(), heights.min())
        needed = max(map(len, labels.values()))
    dots = _line(heights, _ROWS * down, columns * across)
    if is_fine:
        cells = np.einsum("rdca,da->rc", dots.reshape(_ROWS, down, columns, across), _DOT_BITS)
        rows = ["".join(chr(_BRAILLE + cell) if cell else " " for cell in row) for row in cells.tolist()]
    else:
        rows = ["".join("*" if dot else " " for dot in row) for row in dots]
    lines = ["loss".rjust(margin)]
    lines += [f"{labels.get(n, ''):>{margin}} {tick if n in labels else wall}{row}" for n, row in enumerate(rows)]
    lines.append(f"{'':{margin}} {corner}{floor * columns}")
    end = f" {last:,}".rjust(columns - len(f"{first:,}")) if last > first else ""
    lines.append(f"{'step':>{margin}}  {first:,}{end}")
    return "\n".join(line.rstrip() for line in lines)


def _can_encode(text: str, encoding: str | None) -> bool:
    try:
        text.encode(encoding or "ascii")
    except (UnicodeError, LookupError):
        return False
    return True


def _column_means(x: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """Columns with no step lie on the line between their neighbours. A single step takes a single column."""
    places = np.rint((x - x.min()) / (np.ptp(x) or 1) * (count - 1)).astype(np.intp)
    sizes = np.bincount(places)
    filled = np.flatnonzero(sizes)
    means = np.bincount(places, y / sizes[places])[filled].clip(y.min(), y.max())  # Rounding would bend a flat line.
    return np.interp(np.arange(len(sizes)), filled, means)


def _labels(top: float, bottom: float) -> dict[int, str]:
    """By row, with as many digits as tell them apart."""
    if top == bottom:
        return {_ROWS // 2: f"{top:#.4g}"}
    values = {row: top + (bottom - top) * row / (_ROWS - 1) for row in range(0, _ROWS - 1, 3)} | {_ROWS - 1: bottom}
    digits = next((n for n in range(3, 9) if len({f"{x:.{n}g}" for x in values.values()}) == len(values)), 9)
    return {row: f"{value:#.{digits}g}".rstrip(".") for row, value in values.items()}


def _line(heights: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Which dots are set. Each column reaches to the level of the one before, so that a steep line has no gaps."""
    span = np.ptp(heights)
    levels = np.rint((heights.max() - heights) / span * (rows - 1)) if span else np.full(len(heights), rows // 2)
    dots = np.zeros((rows, columns), np.int64)
    before = int(levels[0])
    for column, level in enumerate(map(int, levels)):
        dots[min(level, before + 1) : max(level, before - 1) + 1, column] = 1
        before = level
    return dots
