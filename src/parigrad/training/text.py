"""Reads files and folders as one text, in UTF-8 with LF line ends, however they were saved."""

import codecs
import hashlib
import os
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parigrad.core.errors import FileError

_HEAD_BYTES = 8192
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1b"))
# Installed packages, parts that distributions leave out, and generated tables.
_NOT_LIBRARY = {
    *("site-packages", "dist-packages", "test", "tests", "idlelib", "tkinter", "turtledemo", "ensurepip", "lib2to3"),
    *("encodings", "pydoc_data"),
}


@dataclass
class Text:
    data: bytearray = field(default_factory=bytearray)
    files: int = 0
    binary_files: int = 0  # Skipped.
    not_utf8: list[Path] = field(default_factory=list)  # Text in some other encoding, whose bytes are kept.


def read_text(paths: Sequence[Path], leave_out: Collection[Path] = ()) -> Text:
    """Files in the order given, each once, and a folder's in the order of their names."""
    text, seen = Text(), {os.path.realpath(path) for path in leave_out}
    for path in paths:
        is_folder = os.path.isdir(path)
        for file in _files_under(path) if is_folder else [path]:
            if (real := os.path.realpath(file)) in seen:
                continue  # A second copy could be held out while the first is trained on.
            seen.add(real)
            if not _append(text, file) and not is_folder:
                raise FileError(f"{path} is not text. If it is compressed or a document, save it as plain text first.")
    if not text.data:
        skipped = f", only {text.binary_files} binary file(s)" if text.binary_files else ""
        raise FileError(f"there is no text in {', '.join(map(str, paths))}{skipped}. Give files that hold some.")
    return text


def read_standard_library() -> Text:
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in _files_under(root, _NOT_LIBRARY) if file.suffix == ".py"] if root.is_dir() else []
    files = [file for file in files if "_sysconfigdata" not in file.name and "config-" not in file.parent.name]
    if not files:
        raise FileError(f"this Python has no library source in {root}. Name a text: parigrad train FILE")
    # By name, the last tenth would be little but `xml`. A hash of the name makes it a fair sample of the rest.
    return read_text(sorted(files, key=lambda x: hashlib.sha256(os.fsencode(x.relative_to(root).as_posix())).digest()))


def _unreadable(error: OSError, path: object) -> FileError:
    return FileError(f"cannot read {path}: {error.strerror}. Give a file or folder that exists and that you may read.")


def _files_under(root: Path, unwanted: Collection[str] = ()) -> Iterator[Path]:
    """Regular files, without hidden ones such as those of .git."""

    def fail(error: OSError) -> None:
        raise _unreadable(error, error.filename) from None

    for folder, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in unwanted)
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, files)


def _append(text: Text, path: Path) -> bool:
    """Adds the file if it is text."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if (encoding := _encoding_of(head)) is None:
                text.binary_files += 1
                return False
            data = head + file.read()
    except OSError as error:
        raise _unreadable(error, path) from None
    try:
        decoded = data.decode(encoding)
        data = data if encoding == "utf-8" else decoded.encode()
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise FileError(f"{path} is broken {encoding.upper()} at byte {error.start}. Save it as UTF-8.") from None
        text.not_utf8.append(path)
    text.data += data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    text.files += 1
    return True


def _encoding_of(head: bytes) -> str | None:
    """`None` for a binary file."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding if _decodes_as_text(head, encoding) else None
    if b"\0" not in head:
        return "utf-8" if _has_few_controls(head) else None
    # In UTF-16 with no mark, the zero halves of spaces, line ends and Latin letters fall on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    wide = "utf-16-le" if odd > even else "utf-16-be"
    encoding = wide if abs(odd - even) > len(head) // 32 else "utf-8"  # Logs hold stray zeros.
    return encoding if _decodes_as_text(head, encoding) else None


def _decodes_as_text(head: bytes, encoding: str) -> bool:
    try:
        return _has_few_controls(codecs.getincrementaldecoder(encoding)().decode(head).encode())
    except UnicodeError:
        return False


def _has_few_controls(data: bytes) -> bool:
    """Compressed and random bytes are about a tenth control codes."""
    return len(data) - len(data.translate(None, _CONTROLS)) <= len(data) // 32
