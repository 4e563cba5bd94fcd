"""The folder that a training run saves. It is a stored format, which docs/training.md describes."""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from parigrad import io
from parigrad.core.errors import FileError
from parigrad.io.atomic import replacing
from parigrad.models import GPTConfig, RWKV7Config, own_format

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def unused_folder(parent: Path, stem: str) -> Path:
    return next(path for n in itertools.count(1) if not os.path.lexists(path := parent / f"{stem}-{n}"))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes sure at the start of a run that it can save. A run that saves nothing leaves no new folder."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise FileError(f"cannot save to {folder}: it is a file. Give --out a folder.")
    for name in (CONFIG, WEIGHTS):
        if os.path.lexists(folder / name) and not holds_model(folder):
            raise FileError(
                f"saving would destroy {folder / name}, which is not parigrad's. Give --out another folder."
            )
    new = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            raise FileError(f"cannot save to {folder}: {error.strerror}. Give --out a folder you can write.") from None
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


def holds_model(folder: Path) -> bool:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and own_format.is_own(config)


def save_model(folder: Path, sizes: GPTConfig | RWKV7Config, weights: Mapping[str, np.ndarray]) -> None:
    config = own_format.config_of(sizes)
    # Both files are whole before either is renamed, so a full disk cannot leave one without the other.
    with replacing(folder / WEIGHTS) as weights_draft, replacing(folder / CONFIG) as config_draft:
        io.save(weights_draft, weights)
        config_draft.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def weights_sha256(weights: Mapping[str, np.ndarray]) -> str:
    """Of the arrays' bytes in the order of their names, so that it does not depend on the file's layout."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
