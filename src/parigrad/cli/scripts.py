"""Runs a user's script in this process, as `python SCRIPT ARGS` would."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from parigrad.core.errors import FileError


def readable_script(path: Path) -> Path:
    """Its absolute path."""
    if not path.is_file():
        reason = "it is not a file" if path.exists() else "there is no such file"
        raise FileError(f"cannot run {path}: {reason}. Name a Python script, or nothing to run the op table.")
    if not os.access(path, os.R_OK):
        raise FileError(f"cannot read {path}. Check its permissions.")
    return path.absolute()


def run_script(path: Path, arguments: Sequence[str], device: str | None) -> str | None:
    """Gives how it failed, if it did. Ctrl-C passes through."""
    with _as_main(path, arguments, device):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as error:
            if isinstance(error.code, int | None):
                return f"exited with status {int(error.code)}" if error.code else None
            print(error.code, file=sys.stderr)
            return "exited with status 1"
        except Exception as error:
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_code.co_filename != str(path):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return f"raised {type(error).__name__}"
    return None


@contextmanager
def _as_main(path: Path, arguments: Sequence[str], device: str | None) -> Iterator[None]:
    argv, search_path, streams, folder = sys.argv, sys.path[:], (sys.stdout, sys.stderr), os.getcwd()
    default = os.environ.get("PARIGRAD_DEVICE")
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    if device is not None:
        os.environ["PARIGRAD_DEVICE"] = device  # Unlike default_device, it holds on every thread.
    try:
        yield
    finally:
        sys.argv, sys.path[:], (sys.stdout, sys.stderr) = argv, search_path, streams
        os.chdir(folder)
        os.environ.pop("PARIGRAD_DEVICE", None)
        if default is not None:
            os.environ["PARIGRAD_DEVICE"] = default
