"""Makes users' names and lines safe to show."""

import unicodedata


def printable(text: str, keep: str = "") -> str:
    """Escapes what a terminal would obey rather than show, since file names and samples can hold anything."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") and char not in keep else char
        for char in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
