"""A hash of the compiler's own source, so that nothing which an edited or older compiler made is taken for current."""

import functools
import hashlib
import os
import sys

from parigrad.core.version import IMPORTED_AT_NS

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The layers from the runtime down. Those above can change only the graph, which is hashed for itself.
_LAYERS = "runtime", "backends", "compiler", "library", "ir", "autodiff", "ops", "graph", "core"


def _files() -> list[str]:
    found = []
    for layer in _LAYERS:
        for folder, inner, names in os.walk(os.path.join(_PACKAGE, layer)):
            inner[:] = [name for name in inner if name != "__pycache__"]
            found += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sorted(found)


def is_importing_own_module() -> bool:
    """Whether the caller runs on behalf of one of our modules' top level, and not of a user's code."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_PACKAGE + os.sep)


def is_as_imported() -> bool:
    """False once a file has been edited or upgraded under this process, which may then run either version of it."""
    try:
        return all(os.stat(path).st_ctime_ns < IMPORTED_AT_NS for path in _files())
    except OSError:
        return False


@functools.cache
def source_digest() -> str | None:
    """`None` if the source is not there to read, as in a frozen program, or is not what was imported."""
    digest, paths = hashlib.sha256(), _files()
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(f"\0{path[len(_PACKAGE) :]}\0".encode() + file.read())
                if os.fstat(file.fileno()).st_ctime_ns >= IMPORTED_AT_NS:
                    return None
    except OSError:
        return None
    return digest.hexdigest() if paths else None
