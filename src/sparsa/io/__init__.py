"""Reading and writing files: Matrix Market, FROSTT, `.smtx`, `.npz` and edge lists."""

from sparsa.io.errors import AmbiguousFileWarning, FileError
from sparsa.io.reading import read
from sparsa.io.writing import write

__all__ = ["AmbiguousFileWarning", "FileError", "read", "write"]
