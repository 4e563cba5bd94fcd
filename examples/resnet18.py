"""ResNet-18, ported from PyTorch. It loads timm's ImageNet weights, and prints the likeliest classes of an image.

    python examples/resnet18.py [image.npy]

The file holds bytes as [height, width, 3]; without one, the image is noise. The download needs `huggingface_hub`.
"""

import sys

import numpy as np

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes=1000):
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def download():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def pretrained(path):
    model = ResNet18()
    model.load_state_dict(pg.load(path))
    return model.eval()


def prepared(pixels):
    """From bytes [height, width, 3] to [1, 3, 224, 224]."""
    image = (pg.asarray(pixels, pg.float32) / 255 - pg.asarray(MEAN)) / pg.asarray(STD)
    return F.interpolate(image.transpose(2, 0, 1)[None], (224, 224), mode="bicubic")


if __name__ == "__main__":
    pixels = np.load(sys.argv[1]) if sys.argv[1:] else np.random.default_rng(0).integers(0, 256, (224, 224, 3))
    chances, classes = pg.topk(F.softmax(pretrained(download())(prepared(pixels))[0], axis=-1), 5)
    for number, chance in zip(classes.tolist(), chances.tolist(), strict=True):
        print(f"class {number}: {chance:.1%}")
