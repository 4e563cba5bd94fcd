"""Checks of the values that several commands take."""

from pathlib import Path

import typer

_MAX_COUNT = 2**31 - 1


def positive_count(value: int | None) -> int | None:
    if value is not None and not 1 <= value <= _MAX_COUNT:
        raise typer.BadParameter(
            f"{value}. Use a whole number {'of 1 or more' if value < 1 else f'up to {_MAX_COUNT}'}."
        )
    return value


def nonempty_path(value: str) -> Path:
    if not value:  # As from an unset shell variable. Path would make it the current folder.
        raise typer.BadParameter("an empty path. Name a file or folder, or use . for the current folder.")
    return Path(value)
