"""Makes a tokenizer from the files of a model's folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parigrad.core.errors import Error, FileError
from parigrad.core.extras import require
from parigrad.io.files import read_json, read_text
from parigrad.io.hub import CONFIG, GENERATION_CONFIG, Folder
from parigrad.tokenizers import world
from parigrad.tokenizers.base import AbsentTokenizer, FastTokenizer, Tokenizer, token_count

_END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (_END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Folder, config: Mapping[str, Any]) -> Tokenizer:
    settings = _optional(folder, "special_tokens_map.json") | _optional(folder, "tokenizer_config.json")
    stops = _stop_tokens(folder, config)
    if (backend := _backend(folder, config, settings)) is not None:
        # GPT-2's files name no token, and leave that to the config.
        named = {
            name: backend.id_to_token(token)
            for name in ("bos_token", "eos_token")
            if name not in settings and _is_token(token := config.get(f"{name}_id"))
        }
        named = {name: text for name, text in (named | _named_tokens(settings)).items() if text is not None}
        return FastTokenizer(backend, _chat_template(folder, settings), named, stops)
    if (path := folder.find(world.FILE)) is not None:
        with _blaming(path):
            return world.WorldTokenizer(read_text(path))
    return AbsentTokenizer(str(folder.absence("tokenizer.json", "To work with text, put the model's own there.")))


def for_plain_text(tokenizer: FastTokenizer, source: str) -> FastTokenizer:
    """The model will see neither a chat template nor tokens added around a text, so its prompts must have none."""
    backend, named = tokenizer.backend, dict(tokenizer.named_tokens)
    if backend.num_special_tokens_to_add(False):
        backend.post_processor = None
    special = {token.content for token in backend.get_added_tokens_decoder().values()}
    if not tokenizer.stop_tokens and (ends := [end for end in _USUAL_ENDS if end in special]):
        named["eos_token"] = ends[0]
    tokenizer = FastTokenizer(backend, None, named, tokenizer.stop_tokens)
    tokenizer.vocabulary = token_count(tokenizer)
    if not tokenizer.vocabulary:
        raise FileError(f"the tokenizer {source} has no tokens. Train it first, or use another.")
    return tokenizer


def _optional(folder: Folder, name: str) -> dict[str, Any]:
    return {} if (path := folder.find(name)) is None else read_json(path)


@contextmanager
def _blaming(path: object) -> Iterator[None]:
    try:
        yield
    except (Error, KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # `tokenizers` raises plain exceptions, and its panics are not even those.
        raise FileError(f"{path} is not a whole tokenizer ({error}). Get it again.") from None


def _backend(folder: Folder, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    if (path := folder.find("tokenizer.json")) is not None:
        with _blaming(path):
            backend = require("tokenizers").Tokenizer.from_str(read_text(path))
    elif (
        settings.get("tokenizer_class", config.get("model_type")) in ("gpt2", "GPT2Tokenizer", "GPT2TokenizerFast")
        and (path := folder.find("vocab.json")) is not None
    ):
        with _blaming(f"{path} with merges.txt"):
            backend = _gpt2_backend(path, folder.get("merges.txt", "It belongs with vocab.json."), settings)
    else:
        return None
    with _blaming(f"tokenizer_config.json of {folder.name}"):
        _add_tokens(backend, settings.get("added_tokens_decoder") or {})
    return backend


def _gpt2_backend(vocabulary: Path, merges: Path, settings: Mapping[str, Any]) -> Any:
    library = require("tokenizers")
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    backend = library.Tokenizer(library.models.BPE(read_json(vocabulary), [tuple(line.split(" ")) for line in lines]))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = library.decoders.ByteLevel()
    if backend.token_to_id(_END_OF_TEXT) is not None:
        backend.add_special_tokens([_END_OF_TEXT])
    return backend


def _add_tokens(backend: Any, added: Mapping[str, Any]) -> None:
    """Some models list tokens in their settings that the tokenizer's own file lacks."""
    known = backend.get_added_tokens_decoder()
    for token in sorted(set(map(int, added)) - known.keys()):
        entry = added[str(token)]
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        backend.add_tokens([require("tokenizers").AddedToken(entry["content"], **flags)])
        if backend.token_to_id(entry["content"]) != token:
            raise ValueError(f"{entry['content']!r} is not token {token} of the vocabulary")


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _chat_template(folder: Folder, settings: Mapping[str, Any]) -> str | None:
    if (path := folder.find("chat_template.jinja")) is not None:
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):  # Others than the default are for tools and documents.
        defaults = (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(defaults, None)
    if not isinstance(template, str | None):
        raise FileError(f"chat_template in tokenizer_config.json of {folder.name} is not a text. Get the file again.")
    return template or None


def _is_token(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _stop_tokens(folder: Folder, config: Mapping[str, Any]) -> list[int]:
    stops: list[int] = []
    for name, settings in (CONFIG, config), (GENERATION_CONFIG, _optional(folder, GENERATION_CONFIG)):
        given = settings.get("eos_token_id")
        tokens = [] if given is None else given if isinstance(given, list) else [given]
        if not all(type(token) is int for token in tokens):
            raise FileError(f"eos_token_id in {name} of {folder.name} is {given!r:.40}. Use a whole number, or a list.")
        stops += filter(_is_token, tokens)
    return stops
