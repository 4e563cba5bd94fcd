"""Imports the packages of the `models` extra on first use."""

import importlib
from typing import Any

from parigrad.core.errors import StateError


def require(module: str) -> Any:
    try:
        package = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise StateError(
            f'pretrained models need the package {error.name}. Install it with: pip install "parigrad[models]"'
        ) from None
    if module == "tokenizers" and not package.__version__.startswith("0."):
        raise StateError(
            f"pretrained models need tokenizers 0.x, and {package.__version__} has another interface. "
            'Replace it with: pip install "tokenizers<1"'
        )
    return package
