"""The model that a training run saves in its folder. It is a stored format, which docs/training.md describes."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parigrad.core.errors import FileError
from parigrad.io.atomic import replacing
from parigrad.io.hub import CONFIG, GENERATION_CONFIG
from parigrad.io.safetensors import write_safetensors
from parigrad.models import GPTConfig, RWKV7Config, own_format
from parigrad.tokenizers import sentencepiece_file

if TYPE_CHECKING:
    from parigrad.tokenizers.base import Tokenizer

WEIGHTS = "model.safetensors"
_BYTE_FILES = (CONFIG, WEIGHTS)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", sentencepiece_file.FILE, "rwkv_vocab_v20230424.txt")
_TUNED_FILES = (*_BYTE_FILES, GENERATION_CONFIG, *_TOKENIZER_FILES)
_MARK = "parigrad_format_version"  # In a fine-tuned model's config, to show that a later run may replace it.


def refuse_foreign_files(folder: Path, with_tokenizer: bool) -> None:
    for name in saved_files(with_tokenizer):
        if os.path.lexists(folder / name) and name not in _files_of_ours(folder):
            raise FileError(
                f"saving would destroy {folder / name}, which is not parigrad's. Give --out another folder."
            )


def remove_drafts(folder: Path) -> None:
    """Those of a save that was killed. While there is one of the weights, safetensors has its own beside it."""
    drafts = [path for name in _TUNED_FILES for path in folder.glob(f".*{name}.{'[0-9a-f]' * 8}*.tmp")]
    for path in (*(folder.glob(".tmp??????") if any(WEIGHTS in x.name for x in drafts) else ()), *drafts):
        with suppress(OSError):
            path.unlink()


def saved_files(with_tokenizer: bool) -> tuple[str, ...]:
    return _TUNED_FILES if with_tokenizer else _BYTE_FILES


def holds_model(folder: Path) -> bool:
    return bool(_files_of_ours(folder))


def _files_of_ours(folder: Path) -> tuple[str, ...]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        return ()
    if not isinstance(config, dict):
        return ()
    if own_format.is_own(config):
        return _BYTE_FILES if own_format.is_of_bytes(config) else _TUNED_FILES
    return _TUNED_FILES if _MARK in config else ()


def save_model(
    folder: Path,
    sizes: GPTConfig | RWKV7Config,
    weights: dict[str, np.ndarray],
    tokenizer: "Tokenizer | None" = None,
    generation_config: Mapping[str, Any] | None = None,
) -> None:
    has_files = tokenizer is not None and bool(tokenizer.files())
    files = {CONFIG: _as_json(own_format.config_of(sizes, has_tokenizer=has_files))}
    if tokenizer is not None and (has_files or generation_config):
        files |= _text_files(tokenizer, generation_config or {})
    _save(folder, weights, None, files)


def _text_files(tokenizer: "Tokenizer", generation_config: Mapping[str, Any]) -> dict[str, bytes]:
    settings = {"bos_token_id": tokenizer.start_token, **generation_config}
    settings["eos_token_id"] = sorted(tokenizer.stop_tokens) or None
    return {GENERATION_CONFIG: _as_json(settings), **{name: text.encode() for name, text in tokenizer.files().items()}}


def save_pretrained(folder: Path, model: Any, tokenizer: "Tokenizer", weights: dict[str, np.ndarray]) -> None:
    """As the hub's models are laid out."""
    from parigrad.models.architectures import portable

    config = {
        name: value for name, value in portable(model.config).items() if name != "auto_map"
    }  # Code is not copied.
    config |= {"dtype": "float32", "torch_dtype": "float32", _MARK: own_format.FORMAT_VERSION}
    files = {CONFIG: _as_json(config), **_text_files(tokenizer, model.generation_config)}
    if pieces := sentencepiece_file.written(tokenizer):
        files[sentencepiece_file.FILE] = pieces
    _save(folder, weights, {"format": "pt"}, files)


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _save(
    folder: Path, weights: dict[str, np.ndarray], metadata: dict[str, str] | None, files: dict[str, bytes]
) -> None:
    stale = set(_files_of_ours(folder)) - {WEIGHTS, *files}
    # All files are whole before any is renamed, so a full disk cannot leave one without the others.
    with ExitStack() as drafts:
        write_safetensors(drafts.enter_context(replacing(folder / WEIGHTS)), weights, metadata)
        for name, data in files.items():
            drafts.enter_context(replacing(folder / name)).write_bytes(data)
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def weights_sha256(weights: Mapping[str, np.ndarray]) -> str:
    """Of the arrays' bytes in the order of their names, so that it does not depend on the file's layout."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
