"""Eight models from transformers, with seeded weights, and their training steps through `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers

from benchmarks.results import OURS

VOCABULARY = 30_000


def _language(batch, length):
    tokens = torch.randint(VOCABULARY, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _padded(batch, length):
    return {"attention_mask": (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()}


def _sentences(batch, length):
    return _language(batch, length) | _padded(batch, length) | {"labels": torch.randint(2, (batch,))}


def _translations(batch, length):
    return _sentences(batch, length) | {"labels": torch.randint(VOCABULARY, (batch, length // 2))}


def _speech(batch, length):
    return {"input_features": torch.randn(batch, 80, 3000), "labels": torch.randint(VOCABULARY, (batch, length))}


def _scenes(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def _pictures(batch, side):
    return _scenes(batch, side) | {"labels": torch.randint(2, (batch,))}


class Imported(NamedTuple):
    title: str
    kind: str
    settings: dict
    draw: Callable  # From the batch size and the other size to the keywords of a call.
    on_gpu: tuple[int, int]
    on_cpu: tuple[int, int]

    def build(self):
        kind = getattr(transformers, self.kind)
        torch.manual_seed(0)
        return kind(kind.config_class(**self.settings))

    def batch(self, device, sized_for=None):
        torch.manual_seed(1)
        sizes = self.on_cpu if (sized_for or device) == "cpu" else self.on_gpu
        return {name: x.to(device) for name, x in self.draw(*sizes).items()}


_SIX = {"num_hidden_layers": 6}
_DECODER = {"use_cache": False}
_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, **_SIX}
_EXPERTS = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
IMPORTED = {
    "bert": Imported("BERT of six layers", "BertForSequenceClassification", _SIX, _sentences, (32, 256), (4, 128)),
    "gpt2": Imported("GPT-2 of six layers", "GPT2LMHeadModel", _SIX | _DECODER, _language, (8, 1024), (2, 128)),
    "t5": Imported(
        "T5 of three and three layers",
        "T5ForConditionalGeneration",
        {"num_layers": 3, "decoder_start_token_id": 0, **_DECODER},
        _translations,
        (32, 256),
        (4, 128),
    ),
    "whisper": Imported("Whisper tiny", "WhisperForConditionalGeneration", _DECODER, _speech, (16, 96), (1, 48)),
    "yolos": Imported("YOLOS, a detector", "YolosForObjectDetection", _SMALL, _scenes, (16, 512), (2, 224)),
    "convnext": Imported("ConvNeXt tiny", "ConvNextForImageClassification", {}, _pictures, (64, 224), (4, 128)),
    "swin": Imported(
        "Swin of eight blocks", "SwinForImageClassification", {"depths": [2] * 4}, _pictures, (64, 224), (2, 224)
    ),
    "mixtral": Imported(
        "Mixtral of four layers",
        "MixtralForCausalLM",
        {"num_hidden_layers": 4, **_EXPERTS, **_DECODER},
        _language,
        (8, 1024),
        (2, 128),
    ),
}


def loss_of(output):
    """A detector's own loss matches boxes on the host, so its outputs stand in for that."""
    return output.loss if output.loss is not None else (output.logits**2).mean() + output.pred_boxes.mean()


class CompiledTraining:
    """PyTorch's loop and fused AdamW around the model. On a GPU it autocasts, and Inductor uses CUDA graphs."""

    def __init__(self, name, imported, device):
        self.model, self.batch, is_gpu = imported.build().to(device), imported.batch(device), device != "cpu"
        torch.backends.cudnn.benchmark = True
        options = {"backend": "parigrad"} if name == OURS else {"mode": "reduce-overhead"} if is_gpu else {}
        self.compiled = torch.compile(self.model, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.autocast = partial(torch.autocast, device, torch.bfloat16, enabled=is_gpu)
        self.wait = torch.cuda.synchronize if is_gpu else lambda: None

    def step(self):
        self.optimizer.zero_grad()
        with self.autocast():
            loss = loss_of(self.compiled(**self.batch))
        loss.backward()
        self.optimizer.step()
        return loss.detach()
