"""The settings of one thread that bind when an op is recorded."""

import functools
import os
import sys
import threading
from types import FrameType
from typing import Any, TypeAlias

from parigrad.core.devices import Device
from parigrad.core.dtypes import DType
from parigrad.core.thread_settings import using_setting

Source: TypeAlias = tuple[str, int]


class _Modes(threading.local):
    device: Device | None = None
    autocast: DType | None = None
    matmul_precision: str = "highest"
    exact = False
    source: Source | None = None  # Set while ops are made on behalf of an earlier line, as in a derivative.
    derivatives = 0  # How many derivatives may yet be taken of the ops that are made now.
    random_branch = 0  # Ranks that share a seed draw from the stream under different numbers.
    holds_backlog = False  # Set while lazy work must not be submitted by itself, however much there is.
    replace_constant: Any = None  # A trace's function from a constant node, and its Python value, to the node to use.

    def signature(self) -> tuple[object, ...]:
        autocast = str(self.autocast) if self.autocast is not None else None
        return self.device, autocast, self.matmul_precision, self.exact


modes = _Modes()
using_mode = functools.partial(using_setting, modes)


PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_AS_USERS = PACKAGE + "models" + os.sep, PACKAGE + os.path.join("training", "run.py")
_UNKNOWN = "<unknown>", 0
_library_files: set[str] = set()
_user_files: set[str] = set()


def user_source(depth: int = 1) -> Source:
    """The innermost line of the user's code, at least so many calls up. The bundled models and recipe count too."""
    if (source := modes.source) is not None:
        return source
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in _library_files:
            if file in _user_files:
                return file, frame.f_lineno
            (_library_files if file.startswith(PACKAGE) and not file.startswith(_AS_USERS) else _user_files).add(file)
            continue
        frame = frame.f_back
    return _UNKNOWN
