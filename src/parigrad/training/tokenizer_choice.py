"""The tokenizer that `--tokenizer` names, made ready for a new model."""

from pathlib import Path

from parigrad.core.errors import FileError
from parigrad.data.encoding import token_count
from parigrad.models import own_format
from parigrad.models.sources import Folder, locate, read_json
from parigrad.models.tokenizer_files import read_tokenizer
from parigrad.tokenizers.base import AbsentTokenizer, ByteTokenizer, FastTokenizer, Tokenizer

_FILE = "tokenizer.json"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_CURE = "Give --tokenizer a hub name, a model's folder or a tokenizer.json."


class _OneFile(Folder):
    """Under any other name than the usual one, it need not belong with the files beside it."""

    def find(self, name: str) -> Path | None:
        return self._path if name == _FILE else None


def chosen_tokenizer(source: str | None) -> Tokenizer:
    if source is None:
        return ByteTokenizer()
    folder = _folder(source)
    config = {} if (path := folder.find("config.json")) is None else read_json(path)
    if own_format.is_of_bytes(config) and folder.find(_FILE) is None:
        return ByteTokenizer()
    if isinstance(tokenizer := read_tokenizer(folder, config), AbsentTokenizer):
        raise folder.absence(_FILE, _CURE)
    return _for_plain_text(tokenizer, source) if isinstance(tokenizer, FastTokenizer) else tokenizer


def _folder(source: str) -> Folder:
    if source.endswith(".gguf") or not source or (source.endswith(".json") and not Path(source).expanduser().exists()):
        raise FileError(f"there is no tokenizer's file {source!r}. {_CURE}")
    if isinstance(found := locate(source), Folder):
        return found
    return Folder(found.parent) if found.name == _FILE else _OneFile(found)


def _for_plain_text(tokenizer: FastTokenizer, source: str) -> FastTokenizer:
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
