"""Programs of a few layers, in sizes near thresholds, whose results and gradients are known in float64."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.core.dtypes import widened
from random_programs import layers
from random_programs.layers import shaken
from random_programs.thresholds import MAX_ELEMENTS_RARELY, Edge, Sizes

_SEEDS_FOR_A_CORNER = 23
_MAX_HELD = 1 << 24  # Elements in all, after which no layer is added.


def is_corner(seed):
    return seed % _SEEDS_FOR_A_CORNER == 1


class Step(NamedTuple):
    name: str
    apply: Callable  # On our arrays.
    layer: Callable  # From `layers`.
    operands: tuple[int, ...]


class Network:
    """It starts with a layer that chooses its own operands, and goes on with some that take any."""

    def __init__(self, seed, shift=0, most=MAX_ELEMENTS_RARELY):
        self.random, self.data, self.sizes = random.Random(seed), np.random.default_rng(seed), Sizes(seed, shift, most)
        self.dtype = self.random.choice((*[pg.float32] * 6, *[pg.bfloat16] * 3, pg.float64))
        self.values, self.inputs, self.steps, self.kept, self.axis = [], [], {}, [], None
        first = self.random.choice(_FIRST)
        if is_corner(seed) and most >= MAX_ELEMENTS_RARELY:
            laps, number = divmod(seed // _SEEDS_FOR_A_CORNER, len(_CORNERS))
            first, *self.sizes.given = _CORNERS[number]
            self.sizes.most, self.dtype = most, (pg.float32, pg.bfloat16)[(laps + number) % 2]
        x = first(self)
        for _ in range(self.random.choice((0, 1, 2, 3))):
            if sum(values.size for values in self.values) > _MAX_HELD:
                break
            x = self.random.choice(_LATER)(
                self, x if self.values[x].ndim else _moved(self, "unsqueeze", _unsqueezed, x)
            )
        self.outputs = list(dict.fromkeys([x, self.random.choice(list(self.steps)), *self.kept]))
        self.cotangents = [self._draw(self.values[x].shape) for x in self.outputs]

    def __str__(self):
        made = {n: f"{step.name} of {step.operands}" for n, step in self.steps.items()}
        lines = [f"v{n}: {self.dtype}{list(x.shape)} = {made.get(n, 'input')}" for n, x in enumerate(self.values)]
        return "\n".join([*lines, f"outputs {self.outputs}"])

    def chance(self, probability):
        return self.random.random() < probability

    def rounded(self, values):
        return np.asarray(values).astype(self.dtype).astype(float)

    def _draw(self, shape, low=-1, high=1):
        return self.rounded(self.data.uniform(low, high, shape))

    def input(self, *shape, low=-1, high=1, plain=False):
        """Unless `plain`, it may be a view, in which two axes are swapped or one has a step."""
        luck, axes = self.random.random(), [self.random.randrange(len(shape) or 1) for _ in range(2)]
        if plain or not shape or luck < 0.7:
            self.inputs.append(len(self.values))
            self.values.append(self._draw(shape, low, high))
            return self.inputs[-1]
        if luck < 0.9:
            stored = np.broadcast_to(0, shape).swapaxes(*axes).shape
            x = self.input(*stored, low=low, high=high, plain=True)
            return _moved(self, f"swap {axes}", lambda xp, x: xp.swapaxes(x, *axes), x)
        x = self.input(*shape[:-1], shape[-1] + 3, low=low, high=high, plain=True)
        return _moved(self, "offset", lambda xp, x: x[..., 1:-2], x)

    def weights(self, *shape, depth):
        return self.input(*shape, low=-2 / math.sqrt(depth), high=2 / math.sqrt(depth))

    def add(self, name, apply, layer, *operands):
        place = len(self.values)
        self.steps[place] = Step(name, apply, layer, operands)
        self.values.append(np.asarray(layer(*(self.values[x] for x in operands))[0]))
        return place

    def any_axis(self, x):
        if self.axis is not None:
            return self.axis % self.values[x].ndim
        return self.random.choice((0, -1, self.random.randrange(self.values[x].ndim))) % self.values[x].ndim

    def some_axes(self, x):
        return tuple(sorted({self.any_axis(x) for _ in range(self.random.choice((1, 1, 2)))}))

    def run(self, *inputs):
        """The outputs, from arrays that stand for the inputs."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for place, step in self.steps.items():
            values[place] = step.apply(*(values[x] for x in step.operands))
        return [values[x] for x in self.outputs]

    def expected_with_noise(self, seed):
        token = layers.noise.set((np.random.default_rng(seed), float(ml_dtypes.finfo(self.dtype).eps) / 2))
        try:
            return self.expected()
        finally:
            layers.noise.reset(token)

    def expected(self):
        """The outputs and then the gradients."""
        values, backs = {x: self.values[x] for x in self.inputs}, {}
        for place, step in self.steps.items():
            shakes = not step.name.startswith(_SELECTING)
            y, backs[place] = step.layer(*(shaken(values[x]) if shakes else values[x] for x in step.operands))
            values[place] = shaken(y) if shakes else y
        grads = dict(zip(self.outputs, self.cotangents, strict=True))
        for place in reversed(self.steps):
            if place in grads:
                for x, grad in zip(self.steps[place].operands, backs.pop(place)(shaken(grads[place])), strict=True):
                    grads[x] = grads.get(x, 0) + shaken(grad)
                    if layers.noise.get():  # A small term that all elements share can round away in each of them.
                        grads[x] = self.rounded(grads[x])
        return [*(values[x] for x in self.outputs), *(grads[x] for x in self.inputs)]


# These pick among values that no rounding has touched, so both sides pick the same.
_SELECTING = "swap", "offset", "max", "sort", "topk"


def _unsqueezed(xp, x):
    return x[None]


def _moved(p, name, move, *operands):
    return p.add(name, partial(move, pg), partial(layers.picked, partial(move, np)), *operands)


def _array(p):
    return p.input(*p.sizes.shape(*[None] * p.random.choice((1, 2, 2, 2, 2, 3, 3))))


def _activation(p, x):
    if p.chance(0.5):
        return p.add("sin", pg.sin, layers.sin, x)
    return p.add("gelu", partial(F.gelu, approximate="tanh"), layers.gelu, x)


def _affine(p, x):
    shape = p.values[x].shape
    own = shape[-1:] if p.chance(0.5) else tuple(n if p.chance(0.5) else 1 for n in shape)
    return p.add("affine", lambda x, a, b: x * a + b, layers.affine, x, p.input(*own), p.input(*own))


def _residual(p, x):
    others = [n for n in p.steps if p.values[n].shape == p.values[x].shape] or [x]
    return p.add("residual", lambda x, a, b: x * a + b, layers.affine, x, p.random.choice(others), x)


def _total(p, x):
    axes = p.some_axes(x)
    scale = layers.damping(math.prod(p.values[x].shape[axis] for axis in axes))
    return p.add(f"sum {axes}", lambda x: x.sum(axes) * scale, partial(layers.total, axes=axes, scale=scale), x)


def _share(p, x):
    def apply(x):
        wide = x.astype(widened(x.dtype))  # Or the smaller term of the gradient would round away in every element.
        return (wide / (1 + (wide * wide).sum(axes, keepdims=True))).astype(x.dtype)

    axes = p.some_axes(x)
    return p.add(f"share {axes}", apply, partial(layers.share, axes=axes), x)


def _along_axis(name, apply):
    def move(p, x):
        axis = p.any_axis(x)
        return p.add(f"{name} {axis}", lambda x: apply(x, axis), partial(getattr(layers, name), axis=axis), x)

    return move


def _hartley(x, axis):
    z = pg.fft.fft(x.astype(widened(x.dtype)), axis=axis, norm="ortho")
    return (pg.real(z) - pg.imag(z)).astype(x.dtype)


def _norm(p, x):
    width, center = p.values[x].shape[-1], p.chance(0.5)
    apply = partial(F.layer_norm, eps=1e-2) if center else lambda x, w, b: F.rms_norm(x, w, eps=1e-2) + b
    layer = partial(layers.norm, axes=-1, center=center)
    return p.add(f"norm {center=}", apply, layer, x, p.input(width), p.input(width))


def _linear(p, x):
    *rows, inner = p.values[x].shape
    columns = p.sizes.extent(p.sizes.most // max(inner, math.prod(rows)), math.prod(rows))
    return p.add("linear", F.linear, layers.linear, x, p.weights(columns, inner, depth=inner), p.input(columns))


def _view(p, x):
    axis, step, luck = p.any_axis(x), p.random.choice((1, 1, 2, -1)), p.random.random()
    if luck < 0.4:
        return _moved(p, f"move {axis}", lambda xp, x: xp.moveaxis(x, axis, -1 if axis == 0 else 0), x)
    if luck < 0.6:
        return _moved(p, "fold", lambda xp, x: x.reshape(x.shape[::-1]), x)
    key = (slice(None),) * axis + (slice(min(1, p.values[x].shape[axis] - 1), None, step),)
    return _moved(p, f"slice {key}", lambda xp, x: x[key], x)


def _views(p, x):
    """More in a row than one kernel sees through."""
    for _ in range(p.random.randint(3, 12 if p.values[x].size < 1 << 19 else 4)):
        x = _view(p, _activation(p, x) if p.chance(0.3) else x)
    return x


def _long_chain(p, x):
    for _ in range(p.sizes.extent(128 if p.values[x].size < 1 << 14 else 4)):
        x = p.add("reflect", lambda x: 0.25 - x, lambda x: (0.25 - x, lambda g: [-g]), x)
    return x


def _concat(p, x):
    axis, count = p.any_axis(x), p.sizes.extent(min(64, p.sizes.most // p.values[x].size))
    parts = [x, *(p.input(*p.values[x].shape, plain=True) for _ in range(count - 1))]
    return _moved(p, f"concat {axis}", lambda xp, *parts: xp.concat(parts, axis=axis), *parts)


def _draw_indices(p, x, axis):
    extent = p.values[x].shape[axis]
    count = p.sizes.extent(p.sizes.most * extent // p.values[x].size)
    return p.data.integers(0, p.random.choice((extent, extent, min(extent, 3))), count)


def _take(p, x):
    index = _draw_indices(p, x, axis := p.any_axis(x))
    return _moved(p, f"take {axis}", lambda xp, x: xp.take(x, xp.asarray(index), axis=axis), x)


def _scatter_add(p, x):
    index, shape = _draw_indices(p, x, axis := p.any_axis(x)), p.values[x].shape
    updates = p.input(*shape[:axis], index.size, *shape[axis + 1 :])
    layer = partial(layers.scatter_add, index=index, axis=axis)
    return p.add(f"scatter_add {axis}", lambda x, y: pg.scatter_add(x, pg.asarray(index), y, axis), layer, x, updates)


def _extreme(p):
    axes = p.some_axes(x := _array(p))
    return p.add(f"max {axes}", lambda x: x.max(axes), partial(layers.extreme, axes=axes), x)


def _sort(p):
    axis, is_top = p.any_axis(x := _array(p)), p.chance(0.4)
    values = p.values[x]
    count = min(values.shape[axis], p.sizes.extent(64)) if is_top else values.shape[axis]
    order = np.argsort(-values if is_top else values, axis, kind="stable").take(range(count), axis)
    apply = (lambda x: pg.topk(x, count, axis)[0]) if is_top else lambda x: pg.sort(x, axis)
    layer = partial(layers.picked, lambda x: np.take_along_axis(x, order, axis))
    return p.add(f"{'topk' if is_top else 'sort'} {axis}", apply, layer, x)


def _matmul(p):
    batch = p.sizes.shape(p.sizes.most // 64) if p.chance(0.25) or p.sizes.given else ()
    most = max(64, p.sizes.most // math.prod(batch))
    rows, columns = p.sizes.shape(None, None, most=most)
    inner = p.sizes.extent(most // max(rows, columns), rows, columns)
    a, b = p.input(*batch, rows, inner), p.weights(*batch, inner, columns, depth=inner)
    return p.add("matmul", pg.matmul, layers.matmul, a, b)


def _dense(p):
    """A layer of a network: no extent is small, and the sums for its bias are large."""
    side = math.isqrt(p.sizes.most)
    rows, columns, inner = (max(p.sizes.extent(n * side) for _ in range(3)) for n in (2, 1, 1))
    x, weight = p.input(rows, inner), p.weights(columns, inner, depth=inner)
    y = p.add("linear", F.linear, layers.linear, x, weight, p.input(columns))
    return p.random.choice((_activation, _norm, _affine))(p, y)


def _experts(p):
    experts, inner, columns = p.sizes.shape(64, None, None)
    picks = p.data.integers(0, experts, p.sizes.extent(p.sizes.most // max(inner, columns)))
    operands = p.input(picks.size, inner), p.weights(experts, inner, columns, depth=inner)
    layer = partial(layers.grouped_matmul, experts=picks)
    return p.add("grouped_matmul", lambda x, w: F.grouped_matmul(x, w, pg.asarray(picks)), layer, *operands)


def _quantized(p):
    columns, blocks = p.sizes.shape(None, None, most=max(1, p.sizes.most // 32))
    rows = p.sizes.extent(min(512, p.sizes.most // max(columns, 32 * blocks)))
    # Whole numbers up to 127, times a power of two, survive packing.
    weight = p.data.integers(-127, 128, (columns, blocks, 32)) * 2.0 ** -(6 + blocks.bit_length() // 2)
    weight[..., 0] = 127 * 2.0 ** -(6 + blocks.bit_length() // 2)
    weight = weight.reshape(columns, -1)

    x = p.input(rows, 32 * blocks, plain=True)
    if in_bytes := p.chance(0.5):  # So do the rows, where they are rounded to bytes.
        p.values[x] = np.round(p.values[x] * 127) / 128
        p.values[x][:, ::32] = 127 / 128

    def apply(x):
        with pg.matmul_precision("int8" if in_bytes else "highest"):
            return F.linear(x, pg.quantize(pg.asarray(weight, pg.float32), "q8_0"))

    return p.add(f"quantized {in_bytes=}", apply, lambda x: (x @ weight.T, lambda g: [g @ weight]), x)


def _cross_entropy(p):
    rows, classes = p.sizes.shape(None, None)
    labels, logits = p.data.integers(0, classes, rows), p.input(rows, classes, low=-4, high=4)

    def apply(logits):
        return F.cross_entropy(logits, pg.asarray(labels), reduction="none").astype(logits.dtype)

    return p.add("cross_entropy", apply, partial(layers.cross_entropy, labels=labels), logits)


def _attention(p):
    width, sharing = p.sizes.extent(300), p.random.choice((1, 1, 2, 3, 9))
    if not p.sizes.given:
        width = p.random.choice((32, 64, 64, 128, width))
    else:
        sharing = p.sizes.extent(9)
    batch, groups, *lengths = p.sizes.shape(4, 8, 2048, 1 << 15, most=p.sizes.most // sharing)
    keys = min(max(lengths), max(64, 2 * p.sizes.most // (batch * groups * width)))
    queries, causal = min(*lengths, keys), p.chance(0.6)
    window = p.sizes.extent(keys) if causal and p.chance(0.3) else None
    mask = p.data.random((queries, keys)) < 0.8 if p.chance(0.2) else None
    age = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    is_seen = (age >= 0) & (age < (window or keys)) if causal else np.ones(age.shape, bool)
    if mask is not None:
        is_seen &= (mask := mask | (age == 0))

    def apply(*operands):
        options = {"mask": None if mask is None else pg.asarray(mask), "causal": causal, "window": window}
        return pg.swapaxes(F.attention(*(pg.swapaxes(x, 1, 2) for x in operands), **options), 1, 2)

    shapes = (batch, queries, groups * sharing, width), *[(batch, keys, groups, width)] * 2
    if queries == keys and p.chance(0.7):  # One projection makes all three.
        whole, ends = p.input(batch, keys, groups * (sharing + 2), width), (groups * sharing, groups * (sharing + 1))
        parts = [
            _moved(p, "part", lambda xp, x, part=part: x[:, :, part], whole)
            for part in (np.s_[: ends[0]], np.s_[ends[0] : ends[1]], np.s_[ends[1] :])
        ]
    else:
        parts = [p.input(*shape) for shape in shapes]
    operands = [_moved(p, "heads first", lambda xp, x: xp.swapaxes(x, 1, 2), x) for x in parts]
    name = f"attention {causal=} {window=} masked={mask is not None}"
    return p.add(name, apply, partial(layers.attention, is_seen=is_seen), *operands)


def _rope(p):
    batch, length, heads, half = p.sizes.shape(4, None, 16, 128, most=p.sizes.most // 2)
    angles = p.data.uniform(0, 7, (length, half))
    cos, sin = p.rounded(np.cos(angles)), p.rounded(np.sin(angles))

    def apply(x):
        return F.rope(x, pg.asarray(cos, x.dtype), pg.asarray(sin, x.dtype))

    return p.add("rope", apply, partial(layers.rope, cos=cos, sin=sin), p.input(batch, length, heads, 2 * half))


def _sliding(p, height, width):
    kernel = tuple(min(extent, p.random.choice((1, 2, 3, 3, 4, 5, 7, 8, 9))) for extent in (height, width))
    kernel = p.sizes.shape(height, width) if p.sizes.given else kernel
    return kernel, p.random.choice((1, 1, 2, 3)), tuple(p.random.randint(0, taps // 2) for taps in kernel)


def _convolution(p):
    batch, channels, height, width = p.sizes.shape(256, 1024, 1024, 1024, most=max(64, p.sizes.most // 2))
    kernel, stride, padding = _sliding(p, height, width)
    groups = p.random.choice((1, 1, 1, channels, math.gcd(channels, 4)))
    depth = channels // groups * math.prod(kernel)
    rows = p.sizes.extent(min(256, p.sizes.most // (groups * max(depth, batch * height * width))))
    operands = (
        p.input(batch, channels, height, width),
        p.weights(rows * groups, channels // groups, *kernel, depth=depth),
    )
    options = {"stride": stride, "padding": padding, "groups": groups}
    return p.add(f"conv2d {options}", partial(F.conv2d, **options), partial(layers.convolution, **options), *operands)


def _pool(p):
    shape, how = p.sizes.shape(8, 64, 1024, 1024), p.random.choice(("max", "avg"))
    kernel, stride, padding = _sliding(p, *shape[2:])
    apply = partial(getattr(F, f"{how}_pool2d"), kernel_size=kernel, stride=stride, padding=padding)
    layer = partial(layers.pool, how=how, kernel=kernel, stride=stride, padding=padding)
    return p.add(f"{how} pool {kernel} {stride} {padding}", apply, layer, p.input(*shape))


def _batch_norm(p):
    batch, channels, length = p.sizes.shape(None, 2048, None)

    def apply(x, weight, bias):
        return F.batch_norm(x, None, None, weight[:, 0], bias[:, 0], training=True, eps=1e-2)

    operands = p.input(max(batch, 2), channels, length), p.input(channels, 1), p.input(channels, 1)
    return p.add("batch_norm", apply, partial(layers.norm, axes=(0, 2), center=True), *operands)


def _many(p):
    """Arrays of one shape, whose kernels are batched, as an optimizer's are."""
    count, shape = p.sizes.extent(256), p.sizes.shape(None, most=max(1, p.sizes.most // 256))
    parts = [p.add("sin", pg.sin, layers.sin, p.input(*shape, plain=True)) for _ in range(count)]
    p.kept += parts
    return parts[-1]


def _reshaped(p):
    """Reshapes that no strides can express, one on another."""
    x = p.input(6, 10, p.sizes.extent(p.sizes.most // 60))
    for _ in range(p.random.randint(2, 5)):
        x = _moved(p, "shuffle", lambda xp, x: xp.permute_dims(x, (2, 0, 1)).reshape(10, 6, -1), x)
    return x


def _after_array(move, axis=None):
    def first(p):
        p.axis = axis
        return move(p, _array(p))

    return first


def _loop(p):
    def apply(x):
        _, ys = pg.scan(
            lambda state, row: (pg.tanh(state / 2 + row),) * 2, pg.zeros_like(x[:, 0]), pg.swapaxes(x, 0, 1)
        )
        return pg.swapaxes(ys, 0, 1)

    return p.add("scan", apply, layers.leaky_sum, p.input(*p.sizes.shape(None, 128, None)))


def _wkv7(p):
    width = p.sizes.extent(300)
    width = width if p.sizes.given else p.random.choice((4, 16, 64, width))
    shape = (*p.sizes.shape(4, 1 << 14, 8, most=max(32, 2 * p.sizes.most // max(width, 8) ** 2)), width)
    r, k, v = (p.input(*shape) for _ in range(3))
    a, b = (p.weights(*shape, depth=16 * width) for _ in range(2))
    return p.add("wkv7", lambda *x: F.wkv7(*x)[0], layers.wkv7, r, p.input(*shape, low=-2, high=-0.3), k, v, a, b)


def _selective_scan(p):
    batch, length, channels, states = p.sizes.shape(4, 4096, 512, 64)
    x, delta = p.input(batch, length, channels), p.input(batch, length, channels, low=0.1, high=1)
    a, b, c = p.input(channels, states, low=-2, high=-0.3), *(p.input(batch, length, states) for _ in range(2))
    return p.add("selective_scan", lambda *x: F.selective_scan(*x)[0], layers.selective_scan, x, delta, a, b, c)


_softmax = _along_axis("softmax", F.softmax)
_cumsum = _along_axis("cumsum", lambda x, axis: pg.cumsum(x, axis) * layers.damping(x.shape[axis]))
_fourier = _along_axis("hartley", _hartley)
_LATER = (
    *(_activation, _affine, _total, _share, _norm, _linear, _view) * 2,
    *(_residual, _views, _long_chain, _concat, _take, _scatter_add, _softmax, _cumsum, _fourier),
)
_FIRST = (
    *map(_after_array, _LATER),
    *(_matmul, _dense, _attention, _convolution) * 3,
    *(_sort, _cross_entropy, _quantized) * 2,
    *(_extreme, _experts, _rope, _pool, _batch_norm, _loop, _wkv7, _selective_scan, _many, _reshaped),
)
# Thresholds that several sizes must meet at once, which chance seldom arranges: a layer, and the sizes that it draws.
_CORNERS = (
    (_cross_entropy, (Edge(128), 1 << 15)),
    (_after_array(_take, 0), (1000,), Edge(1 << 22)),
    (_after_array(_softmax, -1), (64, Edge(1 << 16))),
    (_after_array(_fourier, 0), (96, Edge(3))),
    (_convolution, (1, Edge(4096), 6, 6), (3, 3), 8),
    (_after_array(_softmax, -1), (Edge(256), 16400)),
    (_after_array(_norm), (8, Edge(7168 * 4))),
    (_after_array(_norm), (Edge(1 << 16), 32)),
    (_after_array(_total, -1), (Edge(64), 1 << 16)),
    (_after_array(_cumsum, 0), (Edge(4096), 1 << 10)),
    (_after_array(_fourier, -1), (3, Edge(1 << 13))),
    (_sort, (Edge(1 << 21),)),
    (_matmul, (Edge(600),), (66, 70), 20),
    (_matmul, (Edge(256),), (8, 7), 8),
    (_matmul, (1,), (4, 3), Edge(1 << 20)),
    (_dense, *[Edge(1024)] * 6, *[128] * 3),
    (_attention, 64, 1, (1, 2, Edge(512), 520)),
    (_attention, 32, 1, (4, 4, 512, Edge(512))),
    (_attention, Edge(128), 2, (1, 1, 70, 130)),
    (_attention, Edge(256), 1, (1, 1, 40, 70)),
    (_attention, 64, 9, (1, 2, Edge(8), 3000)),
    (_convolution, (8, 2, 256, Edge(256)), (3, 3), 8),
    (_convolution, (2, Edge(128), 24, 24), (3, 3), 128),
    (_pool, (2, 3, 30, 31), (8, Edge(8))),
    (_pool, (1, 2, 512, Edge(512)), (3, 3)),
    (_quantized, (Edge(8192), 2), 3),
    (_quantized, (3, Edge(1 << 13)), 2),
    (_quantized, (Edge(32), 4), Edge(12)),
    (_experts, (3, 8, 9), Edge(30000)),
    (_wkv7, 4, (1, Edge(1 << 14), 1)),
    (_wkv7, Edge(256), (1, 18, 1)),
    (_selective_scan, (1, Edge(30000), 2, 2)),
    (_many, Edge(240), (5,)),
)
