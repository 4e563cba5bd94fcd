"""The sizes at which the compiler or a kernel changes its ways, and how to draw sizes on both sides of them.

They are read from the source, so a new one is drawn as soon as it is written.
"""

import ast
import functools
import importlib
import math
import random
from pathlib import Path

import parigrad

_SOURCES = (
    *("compiler/passes/*.py", "ir/cpu/*.py", "ir/gpu/*.py", "ir/transposes.py", "ir/combine.py", "ops/views.py"),
    *("library/lowered.py", "library/*/[!b]*.py", "backends/*/target.py"),
)
MAX_ELEMENTS = 1 << 20
# A few programs are larger, to pass the thresholds that lie a little above the others.
MAX_ELEMENTS_RARELY = 1 << 22


def _integers(tree, names):
    """The values of the largest expressions that are made of numbers and the module's constants alone."""
    parts = list(ast.walk(tree))
    is_fixed = all(isinstance(x, ast.Constant | ast.BinOp | ast.operator | ast.Name | ast.Load) for x in parts)
    if is_fixed and isinstance(tree, ast.expr) and all(x.id in names for x in parts if isinstance(x, ast.Name)):
        value = eval(compile(ast.Expression(tree), "<threshold>", "eval"), dict(names))
        return [value] if type(value) is int else []
    return [value for child in ast.iter_child_nodes(tree) for value in _integers(child, names)]


def integers_in(source, names):
    """Those that could be sizes: any in a constant's definition, a comparison, a choice, or a call of min or max."""
    tree = ast.parse(source)
    places = [x.value for x in tree.body if isinstance(x, ast.Assign) and "sample" not in ast.unparse(x)]
    for x in ast.walk(tree):
        is_limit = isinstance(x, ast.Call) and ast.unparse(x.func) in ("min", "max", "ceil_div", "round_up")
        places += [x] * (is_limit or isinstance(x, ast.Compare | ast.IfExp))
    constants = {name: value for name, value in names.items() if name.isupper() and type(value) is int}
    return {value for place in places for value in _integers(place, constants) if value > 1}


@functools.cache
def thresholds():
    """For each, the files that have it."""
    root, found = Path(parigrad.__file__).parent, {}
    for path in sorted(path for pattern in _SOURCES for path in root.glob(pattern) if path.stem != "__init__"):
        name = path.relative_to(root)
        module = importlib.import_module(".".join(("parigrad", *name.with_suffix("").parts)))
        for value in integers_in(path.read_text(), vars(module)):
            found.setdefault(value, []).append(name.as_posix())
    return dict(sorted(found.items()))


class Edge(int):
    """Among given extents, one that takes the shift."""


class Sizes:
    """Draws extents. With a `shift` of -1, 0 and 1, one seed gives three neighbouring sets of them."""

    def __init__(self, seed, shift=0, most=MAX_ELEMENTS_RARELY):
        self._random, self._shift, self._count = random.Random(f"sizes {seed}"), shift, 0
        self.given = []  # Extents and shapes that are handed out before any is drawn.
        budgets = 1 << 12, 1 << 16, MAX_ELEMENTS, MAX_ELEMENTS_RARELY
        self.most = min(most, *self._random.choices(budgets, (2, 7, 10, 1)))

    def _near_threshold(self, most, others):
        """An extent at a threshold, or one whose product with some of the `others` is."""
        factor = math.prod(n for n in others if self._random.random() < 0.75) if self._random.random() < 0.4 else 1
        fitting = [t for t in thresholds() if factor <= t <= most * factor] or [factor]
        # More of them are small, so they are drawn evenly in the logarithm. The largest are where the size is spent.
        octaves = sorted({t.bit_length() for t in fitting})
        octave = self._random.choice(octaves[-2:] if self._random.random() < 0.3 else octaves)
        return self._random.choice([t for t in fitting if t.bit_length() == octave]) // factor

    def _centre(self, most, others):
        luck = self._random.random()
        if luck < 0.1:
            return self._random.randint(1, min(most, 8))
        if luck > 0.9:
            return most
        return round(most ** self._random.random()) if luck < 0.25 else self._near_threshold(most, others)

    def _moved(self, centre):
        self._count += 1
        luck, step = self._random.random(), self._random.choice((-1, 0, 0, 1))
        return max(1, centre + (self._shift if self._count == 1 or luck < 0.3 else step))

    def _shifted(self, extent):
        return extent + self._shift * isinstance(extent, Edge)

    def extent(self, most, *others):
        if self.given:
            return self._shifted(self.given.pop(0))
        return self._moved(self._centre(max(1, most), others))

    def shape(self, *limits, most=None):
        """One extent for each limit, which may be `None`, with a product of about `most` or less."""
        if self.given:
            return tuple(map(self._shifted, self.given.pop(0)))
        centres = {}
        for axis in self._random.sample(range(len(limits)), len(limits)):
            room = max(1, (most or self.most) // math.prod(centres.values()))
            centres[axis] = self._centre(min(room, limits[axis] or room), centres.values())
        extents = {axis: self._moved(centre) if centre > 1 else 1 for axis, centre in centres.items()}
        return tuple(extents[axis] for axis in range(len(limits)))
