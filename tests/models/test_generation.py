"""Generation from a cache or a state, against the same model reading the whole text, and `parigrad generate`."""

import copy
import functools
import json

import numpy as np
import pytest
from model_folders import TEMPLATE, byte_level_tokenizer
from op_table import FULL
from tiny_models import CONFIGS, seeded_weights, skip_slow_driver, tiny_model
from tokenizers import processors

import parigrad as pg
from parigrad.cli.main import main
from parigrad.models import GPT, RWKV7, GPTConfig, RWKV7Config, generate
from parigrad.models.decoder import Decoder, Sampling, capacity_for
from parigrad.models.generation import Continuation, Generation, encode_prompt
from parigrad.tokenizers.base import ByteTokenizer, FastTokenizer
from parigrad.training.model_folder import save_model

BYTES = ByteTokenizer()
LONG, SHORT = "The quick brown fox jumps over the lazy dog. " * 3, "Hi"
OWN = {"own gpt": (GPT, GPTConfig(1, 32, 2, 150)), "own rwkv7": (RWKV7, RWKV7Config(2, 32, 2, 16))}


def made(kind, device="cpu"):
    if kind not in OWN:
        return tiny_model(kind, device)
    with pg.default_device(device):
        model = OWN[kind][0](OWN[kind][1])
    model.load_state_dict(seeded_weights({name: x.shape for name, x in model.state_dict().items()}))
    return model


shared = functools.cache(made)


def rows_of(model, prompts, count=12, sampling=Sampling(), **options):  # noqa: B008
    generation = Generation(model, BYTES, prompts, count, sampling, **options)
    for _ in generation.steps():
        pass
    return generation.rows


def tokens_of(model, prompt, *args, **options):
    return rows_of(model, [prompt], *args, **options)[0].tokens


def assert_greedy(model, rows, device, slack=0):
    """The rows are padded at the end to one length, which changes no earlier logit."""
    texts = [(row.prompt + row.tokens)[:-1] for row in rows]
    padded = [text + [0] * (max(map(len, texts)) - len(text)) for text in texts]
    for row, logits in zip(rows, np.asarray(model(pg.asarray(padded, device=device))), strict=True):
        logits = logits[len(row.prompt) - 1 :][: len(row.tokens)]
        assert (logits.max(-1) - logits[range(len(logits)), row.tokens]).max() <= slack * np.abs(logits).max()


@pytest.mark.parametrize("kind", [*OWN, "llama", "mamba"])
def test_prompts_of_unequal_length_continue_as_if_read_whole(kind, natively):
    skip_slow_driver(natively)
    model = shared(kind, natively)
    rows_of(model, ["Another text, which must leave nothing behind.", LONG], 3)
    rows = rows_of(model, [LONG, SHORT])
    assert [(len(row.tokens), row.finish_reason) for row in rows] == [(12, "max_tokens")] * 2
    assert_greedy(model, rows, natively)


def test_a_row_stops_when_its_context_is_full_and_the_others_go_on():
    model = shared("own gpt", "cpu")
    rows = rows_of(model, [LONG + "x" * 13, SHORT], 140)
    assert [(len(row.tokens), row.finish_reason) for row in rows] == [(3, "context"), (140, "max_tokens")]
    assert_greedy(model, rows, "cpu")


@pytest.mark.parametrize("kind", CONFIGS if FULL else ["gpt2"])
def test_a_packed_model_generates(kind):
    model = made(kind)
    for slot in model.slots().values():
        if slot.is_quantizable and slot.owner.weight.shape[1] % 32 == 0:
            model.set_weight(slot, pg.quantize(slot.owner.weight, "q8_0"))
    assert_greedy(model, rows_of(model, [LONG]), "cpu", slack=0.05)  # Generation rounds activations to 8 bits.


def test_no_length_of_prompt_or_text_compiles_anything_new(traces):
    model = shared("llama", "cpu")
    tokens_of(model, SHORT, 2)
    (decoder,) = model._spare_decoder.decoders
    before = pg.stats("cpu").kernels_compiled, decoder._step
    traces.clear()
    for length in (1, 7, 64, 65, 66, 300):
        assert len(tokens_of(model, "a" * length, 100)) == 100
    assert (pg.stats("cpu").kernels_compiled, decoder._step) == before
    assert not traces


def test_the_cache_is_never_moved():
    decoder = Decoder(shared("llama", "cpu"), 1, 512)
    decoder.prefill([BYTES.encode(LONG)])
    addresses = [
        {x._node.buffer.address for state in decoder.states for x in state} for _ in decoder.tokens(Sampling(), 3)
    ]
    assert addresses[0] == addresses[2] and len(addresses[0]) == 4


def test_a_gpu_is_one_step_ahead_of_the_reader_and_no_more():
    model = shared("llama", "cpu")
    decoder, expected = Decoder(model, 1, 512), tokens_of(model, SHORT, 3)
    decoder.runs_on_host = False
    decoder.prefill([BYTES.encode(SHORT)])
    seen = [(token, int(np.asarray(decoder._position)[0])) for (token,) in decoder.tokens(Sampling(), 3)]
    assert seen == list(zip(expected, [3, 4, 4], strict=True))


def test_a_long_context_takes_one_of_a_few_capacities():
    model = tiny_model("llama", max_position_embeddings=20000)
    assert [capacity_for(model, length) for length in (1, 2048, 2049, 20000)] == [2048, 2048, 8192, 20096]


def test_generations_of_one_model_can_take_turns():
    model = shared("llama", "cpu")
    alone = ["".join(generate(model, BYTES, prompt, 12, 0)) for prompt in (LONG, SHORT)]
    first = generate(model, BYTES, LONG, 12, 0)
    start = next(first)
    second = "".join(generate(model, BYTES, SHORT, 12, 0))
    assert [start + "".join(first), second] == alone
    assert list(map("".join, zip(*generate(model, BYTES, [LONG, SHORT], 12, 0), strict=True))) == alone


def test_new_weights_are_seen_and_a_copy_keeps_its_own():
    model = made("llama")
    before, twin = tokens_of(model, SHORT), copy.deepcopy(model)
    model.load_state_dict(seeded_weights({name: x.shape for name, x in model.state_dict().items()}, seed=1))
    assert tokens_of(model, SHORT) != before == tokens_of(twin, SHORT)


def test_a_seed_repeats_a_text_and_each_token_gets_new_noise():
    model, hot = shared("llama", "cpu"), Sampling(temperature=1e6)
    first, again, other = (tokens_of(model, SHORT, 60, hot, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) > 40  # 54 are expected among 60 even draws from 259.
    unseeded = []
    for _ in range(2):
        pg.random.seed(0)
        unseeded += [tokens_of(model, SHORT, 8, hot) for _ in range(2)]
    assert unseeded[:2] == unseeded[2:] and unseeded[0] != unseeded[1]


def test_top_k_and_top_p_limit_the_draw():
    model = shared("llama", "cpu")
    (row,) = rows_of(model, [SHORT], 60, Sampling(1e6, top_k=4, top_p=0.6), seed=0)  # Three of four even shares.
    logits = np.asarray(model(pg.asarray([row.prompt + row.tokens], device="cpu")))[0, len(SHORT) - 1 : -1]
    assert {int((line > line[token]).sum()) for line, token in zip(logits, row.tokens, strict=True)} == {0, 1, 2}


def test_a_stop_token_ends_the_text_and_is_left_out():
    model = shared("llama", "cpu")
    free = tokens_of(model, SHORT)
    expected, tokenizer = free[: free.index(free[5])], ByteTokenizer()
    assert tokens_of(model, SHORT, stop=free[5]) == expected
    tokenizer.stop_tokens = frozenset([free[5]])
    assert "".join(generate(model, tokenizer, SHORT, 12, 0)) == BYTES.decode(expected)


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("aé€😀", [], ["a", "é", "€", "😀"]),
        ("a<e<end>b", ["<end>"], ["a", "<e"]),
        ("xaab", ["ab", "zz"], ["x", "a"]),
        ("a<en", ["<end>"], ["a", "<en"]),
        ("é€x", ["€"], ["é"]),
    ],
)
def test_pieces_are_whole_characters_and_never_part_of_a_stop_text(text, stops, pieces):
    row = Continuation(BYTES, [0], len(text.encode()), None, stops)
    assert [piece for token in text.encode() if (piece := row.add(token))] == pieces


def test_a_chat_model_gets_its_template_unless_raw():
    chat = ByteTokenizer()
    chat.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<bot>' if add_generation_prompt }}"
    )
    messages = [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]
    prompts = [encode_prompt(chat, "Hi", False), encode_prompt(chat, "Hi", True), encode_prompt(chat, messages, False)]
    assert list(map(BYTES.decode, prompts)) == ["<user>Hi<bot>", "Hi", "<system>A<user>B<bot>"]


def test_a_raw_prompt_gets_one_start_token_whether_or_not_it_spells_one():
    backend = byte_level_tokenizer()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = FastTokenizer(backend, TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"})
    chat = [{"role": "user", "content": "Hi"}]
    assert encode_prompt(tokenizer, tokenizer.render_chat(chat), True) == tokenizer.encode_chat(chat)
    prompts = [tokenizer.decode(encode_prompt(tokenizer, text, True)) for text in ("aa", "<s>aa", "a<s>", "<s>", "")]
    assert prompts == ["<s>aa", "<s>aa", "<s>a<s>", "<s>", "<s>"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a" * 401, {}, "401 tokens, but the model's context holds 400"),
        (["a", "a" * 401], {}, "401 tokens"),
        ("", {}, "the prompt is empty"),
        (b"a", {}, "a prompt is a str"),
        ([1, 2], {}, "a prompt is a str"),
        ([{"role": "user", "content": "a"}], {}, "no chat template"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": ""}, "empty stop text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_arguments_are_refused_at_the_call(prompt, options, message):
    with pytest.raises(pg.Error, match=message):
        generate(shared("llama", "cpu"), BYTES, prompt, **options)


def test_no_tokens_or_no_prompts_give_no_text():
    model = shared("llama", "cpu")
    assert list(generate(model, BYTES, "a", 0)) == list(generate(model, BYTES, [])) == []


@pytest.fixture
def command(tmp_path, capsys):
    """Runs `parigrad generate` on a folder such as `parigrad train` saves."""
    model = shared("own gpt", "cpu")
    save_model(tmp_path, model.config, {name: np.asarray(x) for name, x in model.state_dict().items()})
    return lambda *words: (main(["generate", str(tmp_path), *words, "--device", "cpu"]), *capsys.readouterr())


def test_the_command_writes_one_json_line(command):
    status, output, errors = command(SHORT, "--temperature", "0", "--max-tokens", "12", "--json")
    record, expected = json.loads(output), tokens_of(shared("own gpt", "cpu"), SHORT)
    assert (status, errors, output.count("\n")) == (0, "", 1)
    assert (record["token_ids"], record["text"]) == (expected, BYTES.decode(expected))
    assert record["first_token_seconds"] > 0 and record["tokens_per_second"] > 0


def test_the_command_escapes_controls_and_says_when_the_context_is_full(command):
    words = SHORT, "--temperature", "1e6", "--seed", "3"
    text = json.loads(command(*words, "--json")[1])["text"]
    status, output, errors = command(*words)
    assert status == 0 and "context of 150 tokens is full" in errors
    controls = set(map(chr, range(32))) - {"\n", "\t"}
    assert controls & set(text) and not controls & set(output)
    assert [x for x in output if x.isupper()] == [x for x in text if x.isupper()]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["a" * 151], 1, "context holds 150"),
        (["a", "--temperature", "nan"], 2, "--temperature"),
        (["a", "--top-p", "1.5"], 2, "--top-p"),
        (["a", "--max-tokens", "-1"], 2, "--max-tokens"),
        (["a", "--repetition-penalty", "0"], 2, "--repetition-penalty"),
        (["a", "--top-k", "-1"], 2, "--top-k"),
        (["a", "--stop", ""], 2, "--stop"),
        (["a", "--quantize", "q3"], 2, "q8_0"),
    ],
)
def test_the_command_reports_bad_input_in_one_line(command, words, status, message):
    actual, output, errors = command(*words)
    assert (actual, output, errors.count("\n")) == (status, "", 1) and message in errors


@pytest.mark.parametrize("is_quantized", [False, True], ids=["floats", "quantized"])
@pytest.mark.parametrize("kind", [*OWN, *CONFIGS])
def test_more_tokens_run_no_more_of_the_models_python(kind, is_quantized, traces, on_cpu):
    model, sampling = made(kind), Sampling(temperature=0.8, repetition_penalty=1.1)
    layers = [x for x in model.modules() if isinstance(x, pg.nn.Linear) and x.weight.shape[1] % 32 == 0]
    assert layers
    for layer in layers if is_quantized else ():
        layer.weight = pg.quantize(layer.weight, "q8_0")
    rows_of(model, [LONG], 4, sampling)
    traces.clear()
    assert len(tokens_of(model, LONG, 12, sampling)) == 12 and not traces
