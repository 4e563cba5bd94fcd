"""Tokenizers, their files, streaming and chat templates."""

import json

import numpy as np
import pytest
import tokenizers
from model_folders import byte_level_tokenizer, write_folder, write_json
from tokenizers import decoders, models, normalizers, processors

import parigrad as pg
from parigrad.models import load
from parigrad.tokenizers.base import ByteTokenizer, FastTokenizer
from parigrad.tokenizers.world import FILE, WorldTokenizer

TEXT = "a naïve 日本語 a 🙂🙂 \ufffd b"
CHAT = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}]
PIECES = [*(bytes([byte]) for byte in range(256)), "ab", "abcd", "é ", b"\xe6\x97"]
TABLE = "".join(f"{n} {x!r} {len(x.encode() if isinstance(x, str) else x)}\n" for n, x in enumerate(PIECES, 1))


def sentence_pieces():
    """As Llama 2's: a space belongs to the next word, the first is dropped, and rare characters are bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    backend = tokenizers.Tokenizer(models.BPE({x: n for n, x in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return FastTokenizer(backend)


KINDS = {
    "bytes": ByteTokenizer,
    "byte level": lambda: FastTokenizer(byte_level_tokenizer()),
    "sentence pieces": sentence_pieces,
    "world": lambda: WorldTokenizer(TABLE),
}


def streamed(tokenizer, prompt, tokens):
    stream = tokenizer.stream(prompt)
    return [*map(stream.add, tokens), stream.finish()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_the_rest_of_the_text_after_any_prompt(kind):
    tokenizer = KINDS[kind]()
    tokens = tokenizer.encode(TEXT)
    assert tokenizer.decode(np.array(tokens)) == TEXT
    cuts = [cut for cut in range(len(TEXT)) if tokens[: len(start := tokenizer.encode(TEXT[:cut]))] == start]
    assert len(cuts) > 12
    for cut in cuts:
        prompt = tokenizer.encode(TEXT[:cut])
        *pieces, last = streamed(tokenizer, prompt, tokens[len(prompt) :])
        assert ("".join(pieces), last) == (TEXT[cut:], "")


@pytest.mark.parametrize("kind", KINDS)
def test_a_character_cut_short_is_shown_as_broken_only_at_the_end(kind):
    tokenizer = KINDS[kind]()
    *pieces, last = streamed(tokenizer, [], [*tokenizer.encode("ï🙂")[:-1], 10**6])
    assert ("".join(pieces), set(last)) == ("ï", {"\ufffd"})


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_text_or_tokens_is_refused(kind):
    tokenizer = KINDS[kind]()
    for function, value, message in [
        (tokenizer.encode, ["a"], "needs a str"),
        (tokenizer.encode, "a\udcff", "not valid Unicode at character 1"),
        (tokenizer.decode, [[1]], "one row"),
        (tokenizer.decode, [-100], "-100 is not a token"),
        (tokenizer.encode_chat, CHAT, "no chat template"),
    ]:
        with pytest.raises(pg.Error, match=message):
            function(value)


def test_the_world_tokenizer_takes_the_longest_piece_and_its_table_is_never_run(tmp_path):
    write_folder(tmp_path, "rwkv7")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / FILE).write_text(TABLE, "utf-8", newline="\r\n")
    assert load(tmp_path, "cpu")[1].encode("abcabcdé ") == [257, 100, 258, 259]
    (tmp_path / FILE).write_text(TABLE + "261 str(12) 2\n", "utf-8")
    with pytest.raises(pg.FileError, match=f"{FILE} is not a whole tokenizer"):
        load(tmp_path, "cpu")


def test_settings_come_from_all_the_files_and_a_chat_gets_no_second_start_token(tmp_path):
    write_folder(tmp_path, eos_token_id=5)
    backend = byte_level_tokenizer()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}<new>"}]
    added = {"259": {"content": "<new>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": templates, "added_tokens_decoder": added})
    write_json(tmp_path / "special_tokens_map.json", {"bos_token": {"content": "<s>"}, "eos_token": "</s>"})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [6, 7]})
    tokenizer = load(tmp_path, "cpu")[1]
    assert (tokenizer.stop_tokens, tokenizer.start_token) == ({5, 6, 7, 257}, 256)
    assert tokenizer.encode("!!!") == [256, 0, 0, 0]
    assert tokenizer.encode_chat(CHAT) == [256, 259]


def test_gpt2s_older_pair_of_files_serves_as_a_tokenizer(tmp_path):
    write_folder(tmp_path, "gpt2")
    (tmp_path / "tokenizer.json").unlink()
    write_json(tmp_path / "vocab.json", {"a": 0, "#": 1, "Ġ": 2, "Ġa": 3, "##": 4, "<|endoftext|>": 5})
    (tmp_path / "merges.txt").write_text("#version: 0.2\nĠ a\n# #\n", "utf-8")
    assert load(tmp_path, "cpu")[1].encode("a a##<|endoftext|>") == [0, 3, 4, 5]


def rendered(template, chat=CHAT):
    return FastTokenizer(byte_level_tokenizer(), template).render_chat(chat)


def test_templates_have_the_helpers_of_the_hub_and_messages_stay_text():
    template = """
    {%- for m in messages * 2 %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}{{ 2 ** 3 }}{{ strftime_now('%%') }}{{ tools is none }}"""
    assert rendered(template) == json.dumps(CHAT[0], ensure_ascii=False) + "8%True"


BAD_TEMPLATES = {
    "{{ messages.__class__.__mro__ }}": "unsafe",
    "{{ raise_exception.__globals__.sys }}": "unsafe",
    "{{ messages.append(1) }}": "unsafe",
    "{% include 'config.json' %}": "no loader",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "runs too long",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
    "{{ 'a' * 10 ** 10 }}": "too long a text",
    "{{ 9 ** (9 ** 9) }}": "too large a number",
    "{{ raise_exception('Roles must alternate') }}": "Roles must alternate",
    "{% if %}": "Expected an expression",
}


@pytest.mark.parametrize("template", BAD_TEMPLATES)
def test_a_template_that_reaches_out_runs_away_or_refuses_gives_an_error(template):
    with pytest.raises(pg.ArgumentError, match=f"chat template failed: .*{BAD_TEMPLATES[template]}"):
        rendered(template)
