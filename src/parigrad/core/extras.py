"""Imports the packages of an extra on first use."""

import importlib
from typing import Any

from parigrad.core.errors import StateError


def require(module: str, extra: str = "models", subject: str = "pretrained models need") -> Any:
    try:
        package = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise StateError(
            f'{subject} the package {error.name}. Install it with: pip install "parigrad[{extra}]"'
        ) from None
    if module == "tokenizers" and not package.__version__.startswith("0."):
        raise StateError(
            f"pretrained models need tokenizers 0.x, and {package.__version__} has another interface. "
            'Replace it with: pip install "tokenizers<1"'
        )
    return package
