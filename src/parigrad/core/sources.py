"""Where in another framework's model an op came from, and how any source is shown."""

import os
from typing import Any, Self

from parigrad.core.modes import Source


class ModelSource(tuple[str, int]):
    """A file and a line, with the `part` of the model there: a PyTorch module, or an ONNX node, whose line is 0.

    It is still a pair, so that the common source stays a plain tuple, which is the cheapest to make.
    """

    part: str

    def __new__(cls, file: str, line: int, part: str) -> Self:
        source = super().__new__(cls, (file, line))
        source.part = part
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelSource, (*self, self.part)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelSource) and self.part == other.part and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, self.part))


def with_part(source: Source) -> tuple[str, int, str]:
    return *source, getattr(source, "part", "")


def place_text(file: str, line: int, part: str, short: bool = False) -> str:
    """The `short` form is for a column of a table. It has the file's name and the line, or else the part alone."""
    if part and not line:
        return part if short else f"{part} of {file}"
    if short:
        return f"{os.path.basename(file)}:{line}"
    return f"{file}:{line}, in {part}" if part else f"{file}:{line}"


def source_text(source: Source) -> str:
    return place_text(*with_part(source))
