"""Small models from `transformers` through `torch.compile(backend="parigrad")`, against eager PyTorch."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from parigrad.frontends.torch.backend import compile_graph

pytestmark = pytest.mark.filterwarnings("error::parigrad.frontends.torch.backend.FallbackWarning")


@pytest.fixture
def model(device):
    if device == "webgpu" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"this PyTorch cannot use {device}")
    torch._dynamo.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=99, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).to(device)


def compiled_twin(model):
    twin = copy.deepcopy(model)
    twin.forward = torch.compile(twin.forward, backend=compile_graph)
    return twin


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_scores(model, cache):
    prompt = torch.randint(3, 99, (2, 5), device=model.device)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    actual, expected = (
        each.eval().generate(prompt, cache_implementation=cache, **options) for each in (compiled_twin(model), model)
    )
    assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits), rtol=1e-4, atol=1e-4)


def test_steps_with_activation_checkpointing_give_the_same_weights(model):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    tokens, models = torch.randint(3, 99, (2, 7), device=model.device), (compiled_twin(model), model)
    for each in models:
        optimizer = torch.optim.SGD(each.train().parameters(), lr=0.1)
        for _ in range(3):
            each(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*(each.state_dict() for each in models), rtol=1e-4, atol=1e-4)
