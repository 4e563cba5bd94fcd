"""The tokenizer that `--tokenizer` names, made ready for a new model."""

from pathlib import Path

from parigrad.core.errors import FileError
from parigrad.io.files import read_json
from parigrad.io.hub import CONFIG, Folder, locate
from parigrad.models import own_format
from parigrad.tokenizers.base import AbsentTokenizer, ByteTokenizer, FastTokenizer, Tokenizer
from parigrad.tokenizers.loading import for_plain_text, read_tokenizer

_FILE = "tokenizer.json"
_CURE = "Give --tokenizer a hub name, a model's folder or a tokenizer.json."


class _OneFile(Folder):
    """Under any other name than the usual one, it need not belong with the files beside it."""

    def find(self, name: str) -> Path | None:
        return self._path if name == _FILE else None


def chosen_tokenizer(source: str | None) -> Tokenizer:
    if source is None:
        return ByteTokenizer()
    folder = _folder(source)
    config = {} if (path := folder.find(CONFIG)) is None else read_json(path)
    if own_format.is_of_bytes(config) and folder.find(_FILE) is None:
        return ByteTokenizer()
    if isinstance(tokenizer := read_tokenizer(folder, config), AbsentTokenizer):
        raise folder.absence(_FILE, _CURE)
    return for_plain_text(tokenizer, source) if isinstance(tokenizer, FastTokenizer) else tokenizer


def _folder(source: str) -> Folder:
    if source.endswith(".gguf") or not source or (source.endswith(".json") and not Path(source).expanduser().exists()):
        raise FileError(f"there is no tokenizer's file {source!r}. {_CURE}")
    if isinstance(found := locate(source), Folder):
        return found
    return Folder(found.parent) if found.name == _FILE else _OneFile(found)
