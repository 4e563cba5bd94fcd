"""The quick start's example that needs PyTorch and the hub."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file

import parigrad as pg


def test_bert_learns_its_labels_and_loads_back_into_pytorch(tmp_path, monkeypatch):
    try:
        hf_hub_download("google-bert/bert-base-uncased", "config.json")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    page, names = (Path(__file__).parents[2] / "docs" / "quick-start.md").read_text(encoding="utf-8"), {}
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    pg.random.seed(0)
    exec(page.partition("```py\n")[2].partition("```")[0], names)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(names["name"])
    original.load_state_dict(load_file("bert.safetensors"))
    result = original(**{name: torch.tensor(x.tolist()) for name, x in names["batch"].items()})
    assert result.logits.argmax(1).tolist() == [1, 1, 0, 0] and result.loss < 0.3
