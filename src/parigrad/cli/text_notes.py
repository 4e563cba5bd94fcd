"""What `parigrad train` says about its text: the progress of encoding it, and what was found."""

import time

from parigrad.cli.display import Display
from parigrad.core.text import format_bytes
from parigrad.data.corpus import Corpus
from parigrad.data.text import Text
from parigrad.data.token_file import TokenFile

_QUIET_SECONDS, _MAX_PAUSE_SECONDS = 3, 60


class EncodingProgress:
    """A `token_cache.Report` that is silent about quick work, and speaks less often the longer it takes."""

    def __init__(self, display: Display) -> None:
        self._display, self._work, self._start, self._due = display, "", 0.0, 0.0

    def __call__(self, work: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if work != self._work:
            self._work, self._start, self._due = work, now, now + _QUIET_SECONDS
        if now < self._due:
            return
        spent = now - self._start
        self._due = now + min(max(spent / 4, _QUIET_SECONDS), _MAX_PAUSE_SECONDS)
        if work == "waiting":
            status = "for another process, which is encoding the same text"
        elif total and 0 < done <= total:
            status = f"{format_bytes(done)} of {format_bytes(total)}, {_duration(spent * (total / done - 1))} left"
        else:
            status = format_bytes(done)
        self._display.note(work, status)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def describe_text(display: Display, text: Text, corpus: Corpus, is_default: bool) -> None:
    assert isinstance(corpus.tokens, TokenFile)
    tally = corpus.tokens.tally
    summary = f"{format_bytes(tally.text_bytes)} in {_files(tally.files)}"
    summary += " of Python's standard library" if is_default else ""
    summary += f", {len(corpus.tokens):,} tokens" if corpus.unit == "token" else ""
    summary += f"; skipped {_files(tally.binary_files, 'binary ')}" if tally.binary_files else ""
    display.note("text", summary)
    if tally.first_not_utf8 is not None:
        names = _names(text.files[tally.first_not_utf8].path, tally.not_utf8)
        display.note("warning", f"not UTF-8, so learned as raw bytes: {names}. For a readable sample, save as UTF-8.")
    if tally.first_markup is not None:
        names = _names(text.files[tally.first_markup].path, tally.markup)
        field = text.field or "text"
        display.note("warning", f"not whole records of text in a field {field!r}, so learned markup and all: {names}")
    if tally.other_records:
        reason = f": {tally.why_other_records}" if tally.why_other_records else ""
        display.note("warning", f"skipped {_files(tally.other_records, 'data ')}{reason}")


def _names(first: str, count: int) -> str:
    return f"{first} and {count - 1:,} more" if count > 1 else first


def _files(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}file{'s' * (count != 1)}"
