"""Models and training steps that are written once, since parigrad and PyTorch name their layers alike."""

from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import EAGER
from benchmarks.results import OURS

TOKENS, FEATURES, CLASSES = 1000, 32, 10


class Parigrad:
    nn = pg.nn

    def __init__(self, device, compiled):
        self.device, self.compile = device, pg.compile if compiled else lambda f: f
        self.array = partial(pg.asarray, device=device)
        self.concat = pg.concat

    def model(self, build):
        with pg.default_device(self.device):
            pg.random.seed(0)
            return build(self.nn)

    def training_step(self, build, bfloat16=False):
        model = self.model(build)
        optimizer = pg.optim.AdamW(model.parameters(), 1e-4)

        def loss_of(model, labels, *inputs):
            with pg.autocast(pg.bfloat16 if bfloat16 else None):
                return self.nn.functional.cross_entropy(model(*inputs), labels)

        def step(*batch):
            loss, grads = pg.value_and_grad(loss_of)(model, *batch)
            optimizer.step(grads)
            return loss

        return self.compile(step)


class Torch:
    def __init__(self, device):
        import torch

        self.torch, self.nn, self.device, self.concat = torch, torch.nn, device, torch.cat
        self.array = partial(torch.tensor, device=device)

    def compile(self, f):
        return f

    def model(self, build):
        """With the weights that parigrad draws."""
        model, weights = build(self.nn), Parigrad("cpu", False).model(build).state_dict()
        model.load_state_dict({name: self.torch.tensor(np.asarray(x)) for name, x in weights.items()})
        return model.to(self.device)

    def training_step(self, build, bfloat16=False):
        model = self.model(build)
        optimizer = self.torch.optim.AdamW(model.parameters(), 1e-4)

        def step(labels, *inputs):
            with self.torch.autocast(self.device, self.torch.bfloat16, enabled=bfloat16):
                loss = self.nn.functional.cross_entropy(model(*inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def libraries(device, peers, compiled):
    return {OURS: Parigrad(device, compiled)} | ({EAGER: Torch(device)} if peers else {})


def mlp(nn, layers=3, width=64):
    widths = [FEATURES, *[width] * (layers - 1)]
    hidden = [layer for inputs in widths[:-1] for layer in (nn.Linear(inputs, width), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], CLASSES))


def encoder(nn, layers=2, width=64):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, dropout=0.0, batch_first=True)
            self.embedding, self.head = nn.Embedding(TOKENS, width), nn.Linear(width, CLASSES)
            self.layers = nn.Sequential(*(layer() for _ in range(layers)))

        def forward(self, tokens):
            return self.head(self.layers(self.embedding(tokens)).mean(axis=1))

    return Encoder()


def graph_network(nn, layers=3):
    class GraphNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.messages = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(layers))
            self.head = nn.Linear(FEATURES, CLASSES)

        def forward(self, x, senders, receivers):
            for message in self.messages:
                sent = nn.functional.relu(message(x[senders]))
                x = pg.scatter_add(x, receivers, sent) if nn is pg.nn else x.index_add(0, receivers, sent)
            return self.head(x)

    return GraphNetwork()


def resnet50(nn, stages=(3, 4, 6, 3), width=64):
    def convolution(inputs, outputs, size, stride=1):
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

    class Bottleneck(nn.Module):
        def __init__(self, inputs, inner, stride):
            super().__init__()
            self.branch = nn.Sequential(
                *(*convolution(inputs, inner, 1), nn.ReLU()),
                *(*convolution(inner, inner, 3, stride), nn.ReLU()),
                *convolution(inner, 4 * inner, 1),
            )
            self.shortcut = nn.Sequential(*(convolution(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else ()))

        def forward(self, x):
            return nn.functional.relu(self.branch(x) + self.shortcut(x))

    layers, channels = [*convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))
