"""One line of the table: each contender's figure, and what went wrong."""

import statistics
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

OURS = "parigrad"


@dataclass
class Result:
    """Less is better in every figure. `asides` are shown, but take no part in the ratio."""

    workload: str
    unit: str = "seconds"
    figures: dict[str, float] = field(default_factory=dict)
    asides: tuple[str, ...] = ()
    problems: list[str] = field(default_factory=list)
    agrees: bool = True

    @property
    def ratio(self):
        """The best peer's figure over ours, so that above 1 we lead. Contenders that disagree have none."""
        peers = [figure for name, figure in self.figures.items() if name not in (OURS, *self.asides)]
        return min(peers) / self.figures[OURS] if peers and OURS in self.figures and self.agrees else None

    @contextmanager
    def attempt(self, name):
        """Notes a contender's failure, so that the others' figures survive it."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-4)
            self.problems.append(f"{name} failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")

    def check_agreement(self, answers, tolerance):
        """Compares each contender's numbers with the first's, relative to the largest of them."""
        for name, answer in answers.items():
            first, expected = next(iter(answers.items()))
            error = np.abs(np.subtract(answer, expected)).max() / np.abs(expected).max()
            if not error <= tolerance:
                self.agrees = False
                shown = f": {np.round(answer, 4)} and {np.round(expected, 4)}" if np.size(answer) <= 8 else ""
                self.problems.append(f"{name} differs from {first} by {error:.1e}{shown}")


def geometric_mean(results):
    mean = Result("geometric mean", agrees=all(result.agrees for result in results))
    if all(OURS in result.figures for result in results):
        mean.figures[OURS] = statistics.geometric_mean(result.figures[OURS] for result in results)
    if all(ratios := [result.ratio for result in results]):
        mean.figures["the fastest at each"] = mean.figures[OURS] * statistics.geometric_mean(ratios)
    return mean
