"""One token of a Llama with random weights, against the time that reading its weights takes: a share of bandwidth."""

import math
from collections import deque
from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.results import OURS, Result
from benchmarks.timing import take_turns
from parigrad.models.architectures import build
from parigrad.models.decoder import Decoder, Sampling, capacity_for

LLAMA_1B = {  # The sizes of Llama 3.2 1B.
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000,
    "tie_word_embeddings": True,
}
FLOOR = "its weights at the measured bandwidth"
_PROMPT_TOKENS, _CHECKED_TOKENS, _PROBE_WIDTH = 112, 16, 2048
_SAMPLING = Sampling(temperature=0.7)
_MIN_SHARE = 0.9  # Of the best logit. Rounding in bfloat16 can swap near ties; a wrong token's is near 0.


def random_model(config, device):
    """The weights are drawn on the device, with a variance that keeps each layer's output near 1."""
    model = build(config)
    for seed, slot in enumerate(model.slots().values()):
        if len(slot.shape) == 1:
            values = pg.ones(slot.shape, pg.bfloat16, device=device)
        else:
            bound = math.sqrt(3 / slot.shape[1])
            values = pg.random.uniform(slot.shape, -bound, bound, key=pg.random.key(seed, device=device))
        pg.eval(values := values.astype(pg.bfloat16))
        model.set_weight(slot, values)
    return model


def decoder_and_prompt(model, length=_PROMPT_TOKENS):
    prompt = np.random.default_rng(0).integers(model.vocabulary, size=length).tolist()
    return Decoder(model, 1, capacity_for(model, length)), prompt


def _check_against_whole_text(result, decoder, prompt):
    """Greedy tokens from the cache must be the best ones when the model reads the whole text at once."""
    decoder.prefill([prompt])
    tokens = [token for (token,) in decoder.tokens(Sampling(), _CHECKED_TOKENS)]
    text = pg.asarray([prompt + tokens], device=decoder.device)
    logits = np.asarray(decoder.model(text))[0, len(prompt) - 1 : -1].astype(np.float32)
    if not (logits[range(len(tokens)), tokens] >= _MIN_SHARE * logits.max(-1)).all():
        result.agrees = False
        result.problems.append(f"decoding gave {tokens}, and the whole text {logits.argmax(-1).tolist()}")


def _our_read(rows, device):
    halves = [pg.random.uniform((rows, _PROBE_WIDTH), key=pg.random.key(n, device=device)) for n in range(2)]
    pg.eval(halves)
    read = pg.compile(lambda: (halves[0] + halves[1]).sum(-1))

    def repeat(count):
        for _ in range(count):
            read()
        pg.synchronize(device)

    return repeat


def _their_copy(rows, device):
    import torch

    source, target = torch.ones((2, rows, _PROBE_WIDTH), device=device)

    def repeat(count):
        for _ in range(count):
            target.copy_(source)
        target[0, 0].item()

    return repeat


def run(device, config, peers, **timing):
    """The ratio is the share of bandwidth. A token is sampled and read on the host, as when streaming."""
    model = random_model(config, device)
    count = sum(array.size for array in model.parameters().values())
    result = Result(f"a token of a Llama of {count / 1e9:.3g}B bfloat16 weights")
    decoder, prompt = decoder_and_prompt(model)
    _check_against_whole_text(result, decoder, prompt)
    decoder.prefill([prompt])
    probes = {}
    for name, make in ({"our read": _our_read} | ({"PyTorch's copy": _their_copy} if peers else {})).items():
        with result.attempt(name):  # Each touches two float32 arrays, which together are as large as the weights.
            probes[name] = make(count // (4 * _PROBE_WIDTH), device)
    runs = {OURS: lambda tokens: deque(decoder.tokens(_SAMPLING, tokens), 0), **probes}
    take_turns(result, runs, **{"rounds": 5, "turn_seconds": 0.1} | timing)
    if times := [result.figures.pop(name) for name in probes if name in result.figures]:
        result.figures[FLOOR] = min(times)
        result.workload += f"; bandwidth {2 * count / min(times) / 1e9:,.0f} GB/s"
    yield result


def calls(device, config):
    decoder, prompt = decoder_and_prompt(random_model(config, device))
    decoder.prefill([prompt])
    yield "a token of a Llama", partial(decoder.decode_token, sampling=_SAMPLING)
