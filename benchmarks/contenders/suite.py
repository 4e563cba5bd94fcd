"""Eight everyday classifiers at their usual sizes, each written once for parigrad and PyTorch."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import parigrad as pg
from benchmarks.contenders.plain import CLASSES, resnet50

VOCABULARY = 32_000


def _concat_of(nn):
    """Chosen as a model is built. `compile` would run a `forward` that names PyTorch's functions at each call."""
    return pg.concat if nn is pg.nn else importlib.import_module("torch").cat


def llama(nn, layers=8, width=1024, head=128):
    concat = _concat_of(nn)

    def rotated(x, cos, sin):
        return x * cos + concat([-x[..., head // 2 :], x[..., : head // 2]], -1) * sin

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            linear, hidden = partial(nn.Linear, bias=False), width * 11 // 4
            self.first, self.second = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
            self.q, self.k, self.v, self.out = (linear(width, width) for _ in range(4))
            self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

        def forward(self, x, cos, sin):
            y = self.first(x)
            q, k, v = (f(y).reshape(*x.shape[:2], -1, head).swapaxes(1, 2) for f in (self.q, self.k, self.v))
            y = nn.functional.scaled_dot_product_attention(
                rotated(q, cos, sin), rotated(k, cos, sin), v, is_causal=True
            )
            x = x + self.out(y.swapaxes(1, 2).reshape(x.shape))
            y = self.second(x)
            return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))

    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
            self.blocks, self.norm = nn.ModuleList(Block() for _ in range(layers)), nn.RMSNorm(width, 1e-5)

        def forward(self, tokens, cos, sin):
            x = self.embedding(tokens)
            for block in self.blocks:
                x = block(x, cos, sin)
            return self.head(self.norm(x).mean(axis=1))

    return Llama()


def _encoder_layers(nn, layers, width, **options):
    layer = partial(nn.TransformerEncoderLayer, width, width // 64, 4 * width, activation="gelu", batch_first=True)
    return [layer(**options) for _ in range(layers)]


def bert(nn, layers=6, width=768):
    class Bert(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
            self.layers = nn.ModuleList(_encoder_layers(nn, layers, width, dropout=0.1))

        def forward(self, tokens, is_padding):
            x = self.embedding(tokens)
            for layer in self.layers:
                x = layer(x, src_key_padding_mask=is_padding)
            return self.head(x.mean(axis=1))

    return Bert()


def vit(nn, layers=12, width=384):
    class ViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.positions = nn.Conv2d(3, width, 16, 16), nn.Embedding(196, width)
            self.layers = nn.Sequential(*_encoder_layers(nn, layers, width, dropout=0.0, norm_first=True))
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))

        def forward(self, images):
            x = self.patches(images).reshape(len(images), width, -1).swapaxes(1, 2)
            return self.head(self.layers(x + self.positions.weight[: x.shape[1]]).mean(axis=1))

    return ViT()


def mobilenet(nn, stages=((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))):
    def convolution(inputs, outputs, size, stride=1, groups=1):
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)

    class InvertedResidual(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            inner = inputs if outputs == 16 else 6 * inputs
            self.adds_input = stride == 1 and inputs == outputs
            self.branch = nn.Sequential(
                *((*convolution(inputs, inner, 1), nn.ReLU6()) if inner != inputs else ()),
                *(*convolution(inner, inner, 3, stride, inner), nn.ReLU6()),
                *convolution(inner, outputs, 1),
            )

        def forward(self, x):
            return x + self.branch(x) if self.adds_input else self.branch(x)

    layers, channels = [*convolution(3, 32, 3, 2), nn.ReLU6()], 32
    for outputs, blocks, stride in stages:
        for block in range(blocks):
            layers.append(InvertedResidual(channels, outputs, 1 if block else stride))
            channels = outputs
    layers += [*convolution(channels, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(1280, CLASSES))


def unet(nn, widths=(64, 128, 256, 512)):
    concat = _concat_of(nn)

    def block(inputs, outputs):
        pairs = ((nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs))
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(map(block, (3, *widths), widths))
            self.up = nn.ModuleList(block(wide + n, n) for wide, n in zip(widths[::-1], widths[-2::-1], strict=False))
            self.head = nn.Conv2d(widths[0], CLASSES, 1)

        def forward(self, x):
            skips = [self.down[0](x)]
            for down in self.down[1:]:
                skips.append(down(nn.functional.avg_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up in self.up:
                x = up(concat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
            return self.head(x).mean(axis=(2, 3))

    return UNet()


def lstm(nn, layers=2, width=512):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
            self.lstm = nn.LSTM(width, width, layers, batch_first=True)

        def forward(self, tokens):
            return self.head(self.lstm(self.embedding(tokens))[0].mean(axis=1))

    return Classifier()


def recommender(nn, tables=16, width=64):
    concat = _concat_of(nn)

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(VOCABULARY, width) for _ in range(tables))
            hidden = nn.Linear(tables * width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU()
            self.mlp = nn.Sequential(*hidden, nn.Linear(512, CLASSES))

        def forward(self, ids):
            return self.mlp(concat([table(ids[:, n]) for n, table in enumerate(self.tables)], 1))

    return Recommender()


def _tokens(generator, batch, length):
    return (generator.integers(0, VOCABULARY, (batch, length)),)


def _tokens_and_angles(generator, batch, length):
    angles = np.tile(np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, 64, endpoint=False)), 2)
    return *_tokens(generator, batch, length), *(f(angles).astype(np.float32) for f in (np.cos, np.sin))


def _padded_tokens(generator, batch, length):
    return *_tokens(generator, batch, length), np.arange(length) >= generator.integers(length // 2, length, (batch, 1))


def _images(generator, batch, side):
    return (generator.standard_normal((batch, 3, side, side), np.float32),)


class Model(NamedTuple):
    title: str
    build: Callable  # From a library's `nn` to the model.
    draw: Callable  # From a generator, the batch size and the other size to the inputs.
    batch: int
    size: int
    on_cpu: tuple[int, int]  # Both, where the work must be smaller.

    def batch_of(self, generator, device):
        """The labels, and then the inputs."""
        batch, size = self.on_cpu if device == "cpu" else (self.batch, self.size)
        return generator.integers(0, CLASSES, batch), *self.draw(generator, batch, size)


SUITE = {
    "llama": Model("a Llama with rotary embedding written by hand", llama, _tokens_and_angles, 8, 1024, (1, 256)),
    "encoder": Model("an encoder with dropout and a padding mask", bert, _padded_tokens, 32, 256, (4, 128)),
    "vit": Model("ViT-S", vit, _images, 64, 224, (4, 224)),
    "resnet": Model("ResNet-50", resnet50, _images, 64, 224, (4, 224)),
    "mobilenet": Model("MobileNetV2", mobilenet, _images, 64, 224, (8, 224)),
    "unet": Model("a U-Net with group norm", unet, _images, 16, 128, (2, 64)),
    "lstm": Model("a two-layer LSTM", lstm, _tokens, 64, 128, (16, 64)),
    "recommender": Model("embeddings and an MLP", recommender, _tokens, 4096, 16, (1024, 16)),
}
