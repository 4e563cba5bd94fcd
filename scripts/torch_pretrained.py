"""Compares parigrad with PyTorch on pretrained models from the Hugging Face hub, on the cpu.

Outputs and gradients go through both routes. `generate` and the `Trainer` of transformers go through `torch.compile`.
It needs timm for DETR, and accelerate for the `Trainer`.
"""

import argparse
import copy
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from torch._dynamo.utils import counters

from parigrad.frontends.torch.backend import FallbackWarning

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts.torch_architectures import ROUTES, TOLERANCE, errors_of, largest, sensitivity, short_traceback

MODELS = {
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "whisper": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
    "t5": ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    "detr": ("facebook/detr-resnet-50", transformers.AutoModelForObjectDetection),
}
TEXTS = ["Translate to German: The house is small, but it has a garden.", "What is the capital of France?"]


def inputs_for(name, model):
    """Images are smooth noise, and the sound is a rising tone."""
    repository = MODELS[name][0]
    if name in ("vit", "detr"):
        size = (224, 224) if name == "vit" else (256, 320)
        return {"pixel_values": torch.nn.functional.interpolate(torch.randn(2, 3, 12, 12), size, mode="bicubic")}
    if name == "whisper":
        sound = (torch.linspace(20, 90, 48000) ** 2).sin().numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
        return dict(extractor(sound, sampling_rate=16000, return_tensors="pt"))
    return dict(transformers.AutoTokenizer.from_pretrained(repository)(TEXTS, padding=True, return_tensors="pt"))


def compiled_twin(model):
    torch._dynamo.reset()
    counters.clear()
    (twin := copy.deepcopy(model)).compile(backend="parigrad")
    if model.config.is_encoder_decoder:  # `generate` calls the encoder by itself.
        twin.get_encoder().compile(backend="parigrad")
    return twin


def errors(route, model, inputs):
    if model.config.is_encoder_decoder and model.can_generate():
        inputs = inputs | {"decoder_input_ids": model.generate(**inputs, max_new_tokens=8, min_new_tokens=4)}
    ours, own = largest(errors_of(ROUTES[route](model, inputs, "cpu"), model, inputs)), sensitivity(model, inputs)
    report = "outputs {:.0e} and gradients {:.0e}, where rounding moves PyTorch's by {:.0e} and {:.0e}".format(
        *ours, *own
    )
    assert all(error <= max(TOLERANCE, 5 * noise) for error, noise in zip(ours, own, strict=True)), report
    return report


def generate(model, inputs):
    options = {"max_new_tokens": 16, "min_new_tokens": 8}
    actual, expected = (each.generate(**inputs, **options) for each in (compiled_twin(model), model))
    assert torch.equal(actual, expected), f"it gives {actual.tolist()}, and PyTorch {expected.tolist()}"
    return f"the same {actual.numel()} tokens, from {counters['stats']['unique_graphs']} graphs"


def trainer(model, inputs):
    """Dropout is off, since our random numbers are not PyTorch's."""
    model = type(model).from_pretrained(model.name_or_path, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    rows = [{name: x[n] for name, x in inputs.items()} | {"labels": inputs["input_ids"][n]} for n in range(2)]
    losses = []
    for each in (compiled_twin(model), model):
        with tempfile.TemporaryDirectory() as folder:
            options = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
            training = transformers.Trainer(each, transformers.TrainingArguments(folder, **options), train_dataset=rows)
            training.remove_callback(transformers.PrinterCallback)
            training.train()
        losses.append([entry["loss"] for entry in training.state.log_history if "loss" in entry])
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    return f"the losses are {losses[0]}, and PyTorch's {losses[1]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}")
    warnings.simplefilter("error", FallbackWarning)
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # Else Dynamo would quietly run the rest in PyTorch.
    transformers.logging.set_verbosity_error()
    failed = False
    for name in parser.parse_args().names or MODELS:
        repository, kind = MODELS[name]
        torch.manual_seed(0)
        inputs = inputs_for(name, model := kind.from_pretrained(repository).eval())
        checks = {route: lambda *args, route=route: errors(route, *args) for route in ROUTES}
        checks |= (
            {"generate": generate} if name in ("t5", "whisper") else {"Trainer": trainer} if name == "bert" else {}
        )
        for title, check in checks.items():
            try:
                print(f"{repository}, {title}: {check(model, inputs)}", flush=True)
            except Exception as error:
                print(f"{repository}, {title}: FAILED\n{short_traceback(error)}", flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
