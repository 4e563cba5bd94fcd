"""A stored model as its reader found it, before any weight is read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parigrad.tokenizers.base import Tokenizer


class StoredTensor(NamedTuple):
    """`read` gives the values, whole or in consecutive chunks of whole words.

    With a block `format`, it gives uint8 [..., bytes in a row], and `shape` is still that of the values.
    """

    file: Path
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray | Iterator[np.ndarray]]
    format: str | None = None


class StoredModel(NamedTuple):
    """`config` and the tensors' names are as on the hub. `path` is the file that holds the config."""

    path: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    tokenizer: Tokenizer
    generation_config: dict[str, Any]
