"""The GPTs that are trained, with weights and batches that every contender can share."""

import math
from dataclasses import dataclass, replace

import numpy as np

LR, BETAS, EPS, WEIGHT_DECAY, MAX_NORM = 3e-4, (0.9, 0.999), 1e-8, 0.01, 1.0


@dataclass(frozen=True)
class Workload:
    """A step is forward, backward, gradient clipping and AdamW. `bfloat16` means autocast over float32 weights."""

    name: str = "small GPT"
    layers: int = 4
    width: int = 128
    heads: int = 4
    context: int = 128
    vocabulary: int = 256
    batch: int = 16
    device: str = "cpu"
    bfloat16: bool = False
    exact: bool = False

    def __str__(self):
        return f"{self.name}, {'bfloat16' if self.bfloat16 else 'float32'}"

    def weights(self):
        """Under the names of `parigrad.models.GPT`, drawn as it draws them."""
        rng, width = np.random.default_rng(0), self.width

        def normal(shape, std=0.02):
            return rng.standard_normal(shape, np.float32) * np.float32(std)

        layers = {"ln_f": np.ones(width, np.float32)}
        residual_std = 0.02 / math.sqrt(2 * self.layers)
        for number in range(self.layers):
            layers |= {
                f"h.{number}.ln_1": np.ones(width, np.float32),
                f"h.{number}.attn.c_attn": normal((3 * width, width)),
                f"h.{number}.attn.c_proj": normal((width, width), residual_std),
                f"h.{number}.ln_2": np.ones(width, np.float32),
                f"h.{number}.mlp.c_fc": normal((4 * width, width)),
                f"h.{number}.mlp.c_proj": normal((width, 4 * width), residual_std),
            }
        weights = {"wte.weight": normal((self.vocabulary, width)), "wpe.weight": normal((self.context, width))}
        for name, weight in layers.items():
            weights |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(len(weight), np.float32)}
        return weights

    def batches(self, count=4):
        """[count, 2, batch, context]: inputs and targets. Tokens follow Zipf's law, as words do, so the loss falls."""
        shares = 1 / np.arange(1, self.vocabulary + 1)
        shape = count, self.batch, self.context + 1
        tokens = np.random.default_rng(1).choice(self.vocabulary, shape, p=shares / shares.sum()).astype(np.int64)
        return np.stack([tokens[..., :-1], tokens[..., 1:]], axis=1)


SMALL = Workload()
SMALL_ON_GPU = replace(SMALL, device="cuda", bfloat16=True)
GPT2_ON_GPU = Workload("GPT-2 124M at 16 × 1024", 12, 768, 12, 1024, 50304, 16, device="cuda", bfloat16=True)
MEDIUM = Workload("GPT of 6 × 384 at 32 × 256", 6, 384, 6, 256, 256, 32)
MEDIUM_ON_GPU, MEDIUM_ON_VULKAN = replace(MEDIUM, device="cuda"), replace(MEDIUM, device="vulkan")
