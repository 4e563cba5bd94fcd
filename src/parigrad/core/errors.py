"""The errors that parigrad raises. Each derives from `Error` and from the fitting built-in."""


class Error(Exception):
    """The base of every error that parigrad raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the function cannot use."""


class ShapeError(Error, ValueError):
    """Shapes or axes do not fit the operation."""


class DTypeError(Error, TypeError):
    """A dtype or a Python type does not fit the operation."""


class IndexingError(Error, IndexError):
    """An index is out of range or malformed."""


class DeviceError(Error, ValueError, RuntimeError):
    """A device is unknown, absent or failing, or operands live on different devices."""


class OutOfMemoryError(Error, MemoryError):
    """A device cannot hold what was asked of it."""


class TraceError(Error, TypeError, RuntimeError):
    """A traced function did something that cannot be replayed, such as reading a value."""


class StateError(Error, RuntimeError, ValueError):
    """An object was used before it was ready, such as a replay before any capture."""


class FileError(Error, ValueError, OSError):
    """A file is missing, unreadable or not what it should be."""
