"""Finds the files of a text."""

import hashlib
import os
import stat
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from parigrad.backends.disk_cache import cache_folder
from parigrad.core.errors import ArgumentError, FileError
from parigrad.data.formats import Format, format_of

# Of the rules that turn files into tokens. A checkpoint names its own, so that a run resumes on the same tokens.
# Version 1 knows only plain text, JSON lines and gzip, and puts nothing between files of plain text.
VERSION = 2
# Installed packages, parts that distributions leave out, and generated tables.
_NOT_LIBRARY = {
    *("site-packages", "dist-packages", "test", "tests", "idlelib", "tkinter", "turtledemo", "ensurepip", "lib2to3"),
    *("encodings", "pydoc_data"),
}


class TextFile(NamedTuple):
    path: str
    folder: str | None  # The one that the user named, unless they named the file itself.
    format: Format
    compression: str | None  # As its name has it.
    size: int
    is_pipe: bool
    link: str | None = None  # The target, if it is a folder or is missing. Such a link is not followed.


@dataclass(frozen=True)
class Text:
    """Files that have been found, and not yet read."""

    paths: Sequence[Path]
    files: Sequence[TextFile]
    stored_bytes: int | None  # `None` with a pipe, which can be read only once.
    identity: str  # Changes when a file does.
    changed_ns: int  # The latest time on any file.
    field: str | None
    version: int


def read_text(
    paths: Sequence[Path],
    leave_out: Collection[Path] = (),
    field: str | None = None,
    version: int = VERSION,
    outputs_in: Callable[[Path], Collection[str]] = lambda folder: (),
) -> Text:
    """Files in the order given, each once, and a folder's in the order of their names.

    A folder in `leave_out` is passed over where it lies inside one of `paths`, and so are the names that `outputs_in`
    gives for each folder on the way. With a `field`, pipes are JSON.
    """
    seen = {os.path.realpath(path) for path in (*leave_out, cache_folder(), token_folder())}
    files, identity, size, changed, has_pipe = [], hashlib.sha256(), 0, 0, False
    roots = [os.path.realpath(path) for path in paths]
    for number, path in enumerate(paths):
        is_folder = os.path.isdir(path)
        for name in _files_under(path, lambda x: os.path.realpath(x) in seen, outputs_in) if is_folder else [str(path)]:
            if (real := os.path.realpath(name)) in seen:
                continue  # A second copy could be held out while the first is trained on.
            if is_folder and not os.path.isfile(name):
                if version > 1 and not (os.path.isdir(name) and any(map(Path(real).is_relative_to, roots))):
                    files.append(TextFile(name, str(path), *format_of(name), 0, False, link=real))
                    identity.update(ascii((name, real)).encode())
                continue
            seen.add(real)
            try:
                status = os.stat(name)
            except OSError as error:
                raise unreadable(error, name) from None
            is_pipe = not stat.S_ISREG(status.st_mode)
            format, compression = _format_of(name, is_pipe, field, version)
            folder = str(path) if is_folder else None
            files.append(TextFile(name, folder, format, compression, status.st_size, is_pipe))
            # The time of the last change of status gives away an edit that put the other time back.
            times = status.st_mtime_ns, status.st_ctime_ns
            manner: tuple[object, object] = (number if is_folder else None, os.path.basename(name)), format.name
            if version == 1:
                manner = not is_folder, (field or "text") if format is Format.JSON_LINES else None
            identity.update(ascii((real, *manner, status.st_ino, status.st_size, times)).encode())
            size, changed, has_pipe = size + status.st_size, max(changed, status.st_ctime_ns), has_pipe or is_pipe
    if field is not None and all(file.format is Format.TEXT for file in files):
        raise unused_field()
    return Text(paths, files, None if has_pipe else size, identity.hexdigest(), changed, field, version)


def read_standard_library(version: int = VERSION) -> Text:
    root = Path(sysconfig.get_path("stdlib"))
    names = (
        _files_under(root, lambda folder: os.path.basename(folder) in _NOT_LIBRARY, lambda _: ())
        if root.is_dir()
        else ()
    )
    files = [file for file in map(Path, names) if file.suffix == ".py" and file.is_file()]
    files = [file for file in files if "_sysconfigdata" not in file.name and "config-" not in file.parent.name]
    if not files:
        raise FileError(f"this Python has no library source in {root}. Name a text: parigrad train FILE")
    # By name, the last tenth would be little but `xml`. A hash of the name makes it a fair sample of the rest.
    files.sort(key=lambda x: hashlib.sha256(os.fsencode(x.relative_to(root).as_posix())).digest())
    return read_text(files, version=version)


def token_folder() -> Path:
    return cache_folder() / "tokens"


def _format_of(name: str, is_pipe: bool, field: str | None, version: int) -> tuple[Format, str | None]:
    is_stream = is_pipe or name.lower() == "/dev/stdin"  # Which a shell may have opened on a file.
    if version == 1:
        endings = (".jsonl", ".ndjson", *[".json"] * (field is not None))
        has_lines = name.lower().removesuffix(".gz").endswith(endings) or (is_stream and field is not None)
        return Format.JSON_LINES if has_lines else Format.TEXT, None
    format, compression = format_of(name)
    if is_stream and field is not None and format in (Format.TEXT, Format.UNNAMED):
        return Format.JSON, compression
    return format, compression


def unused_field() -> ArgumentError:
    return ArgumentError(
        "--text-field is for JSON lines, JSON arrays and tables, and the text has none with that field. "
        "End their names in .jsonl, .json, .csv, .tsv, .parquet or .arrow."
    )


def unreadable(error: OSError, path: object) -> FileError:
    return FileError(f"cannot read {path}: {error.strerror}. Give a file or folder that exists and that you may read.")


def _files_under(
    root: Path, is_unwanted: Callable[[str], bool], outputs_in: Callable[[Path], Collection[str]]
) -> Iterator[str]:
    """Regular files, and links to folders or to nothing. Not hidden ones, nor those that `outputs_in` names."""

    def fail(error: OSError) -> None:
        raise unreadable(error, error.filename) from None

    for folder, folders, names in os.walk(root, onerror=fail):
        outputs = outputs_in(Path(folder))
        kept = {x for x in (*folders, *names) if not x.startswith(".") and x not in outputs}
        folders[:] = sorted(x for x in folders if x in kept and not is_unwanted(os.path.join(folder, x)))
        files = (str(Path(folder, name)) for name in sorted(names) if name in kept)
        yield from (x for x in files if os.path.isfile(x) or (os.path.islink(x) and not os.path.exists(x)))
        yield from filter(os.path.islink, (str(Path(folder, name)) for name in folders))
