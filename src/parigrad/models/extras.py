"""Imports the packages of the `models` extra on first use."""

import importlib
from typing import Any

from parigrad.core.errors import StateError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise StateError(
            f'pretrained models need the package {error.name}. Install it with: pip install "parigrad[models]"'
        ) from None
