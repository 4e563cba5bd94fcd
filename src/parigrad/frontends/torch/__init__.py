"""The PyTorch front end, which is the only part of parigrad that imports torch."""

import importlib.util
from typing import Any

from parigrad.core.errors import StateError
from parigrad.nn.module import Module


def from_torch(module: Any, /, *example_args: Any, **example_kwargs: Any) -> Module:
    """A PyTorch module as an `nn.Module` on the default device, with the same names and a copy of its values.

    It is called as the original was, with our arrays, in any sizes that the original's code allows.
    """
    if importlib.util.find_spec("torch") is None:
        raise StateError("from_torch needs PyTorch. Install it with `pip install torch`.")
    from parigrad.frontends.torch.converted import convert

    return convert(module, example_args, example_kwargs)
