"""Errors about files, each a `SparsaError` and also the built-in class that a caller would expect."""

from sparsa.errors import SparsaError, SparsaValueError
from sparsa.system.file_system import portable_error


class FileError(SparsaError, OSError):
    """The system could not read or write a file."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class MissingFileError(FileError, FileNotFoundError):
    """A file, or the folder that should hold it, does not exist."""


class FilePermissionError(FileError, PermissionError):
    """This process may not read or write a file."""


class IsFolderError(FileError, IsADirectoryError):
    """A path names a folder where a file was expected."""


class NotFolderError(FileError, NotADirectoryError):
    """A path leads through something that is not a folder."""


class AmbiguousFileError(SparsaValueError):
    """A file can be read in two ways. The message names the option that settles it."""


class LabelledRowsError(AmbiguousFileError):
    """`read` met LIBSVM text under another kind's name, and would lose its labels."""


def file_error(action: str, name: str, error: OSError) -> FileError:
    """The counterpart of `error`, which came from trying to `action` the file `name`."""
    error = portable_error(error, name)
    kinds = MissingFileError, FilePermissionError, IsFolderError, NotFolderError
    kind = next((kind for kind in kinds if issubclass(kind, type(error)) and type(error) is not OSError), FileError)
    cause = error.strerror or str(error)
    return kind(error.errno, f"cannot {action} it: {cause[:1].lower()}{cause[1:]}", name)
