"""The ops that have kernels of their own, each whole in one folder."""

import functools
import importlib
from pathlib import Path


@functools.cache
def load(part: str) -> None:
    """Imports the file of this name from each op's folder, which registers what it defines."""
    for path in sorted(Path(__file__).parent.glob(f"*/{part}.py")):
        importlib.import_module(f"{__name__}.{path.parent.name}.{part}")
