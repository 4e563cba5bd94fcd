"""Shows counts, sizes and users' own names in messages."""

import math
import unicodedata


def printable(text: str, keep: str = "") -> str:
    """Escapes what a terminal would obey rather than show, since file names and samples can hold anything."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") and char not in keep else char
        for char in text
    )


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_bytes(count: float) -> str:
    power = min(5, int(math.log2(count) // 10)) if count >= 1 else 0
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count:.0f} B"
