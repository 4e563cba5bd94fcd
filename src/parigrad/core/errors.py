"""The errors that parigrad raises. Each derives from `Error` and from the fitting built-in."""

import threading


class _Raised(threading.local):
    shape_errors = 0  # A trace with run-time sizes must know whether its function caught one.


raised = _Raised()


class Error(Exception):
    """The base of every error that parigrad raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the function cannot use."""


class ShapeError(Error, ValueError):
    """Shapes or axes do not fit the operation."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        raised.shape_errors += 1


class AxisError(ShapeError, IndexError):
    """An axis is out of range."""


class DTypeError(Error, TypeError):
    """A dtype or a Python type does not fit the operation."""


class IndexingError(Error, IndexError):
    """An index is out of range or malformed."""


class DeviceError(Error, ValueError, RuntimeError):
    """A device is unknown, absent or failing, or operands live on different devices."""


class RankError(DeviceError):
    """The ranks of a distributed run cannot reach each other, or disagree, or one of them has exited."""


class OutOfMemoryError(Error, MemoryError):
    """A device cannot hold what was asked of it."""


class TraceError(Error, TypeError, RuntimeError):
    """A traced function did something that cannot be replayed, such as reading a value."""


class StateError(Error, RuntimeError, ValueError):
    """An object was used before it was ready, such as a replay before any capture."""


class LostWriteError(Error, RuntimeError):
    """A write went to a copy, such as a slice or a row, where nothing could see it."""


class FileError(Error, ValueError, OSError):
    """A file is missing, unreadable or not what it should be."""


class SharingError(Error, BufferError, ValueError):
    """Memory cannot be shared with another library in the way that was asked."""


LEFT_BEHIND = (
    "An array has no value outside the Graph that it belongs to, nor outside a compiled call that raised an error, "
    "nor on another thread while that call is traced."
)
