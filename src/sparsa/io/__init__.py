"""Reading and writing files: Matrix Market, FROSTT, `.smtx`, `.npz`, edge lists, and training examples."""

from sparsa.io.errors import AmbiguousFileWarning, FileError
from sparsa.io.libsvm.reading import read_libsvm, stream_libsvm
from sparsa.io.reading import read
from sparsa.io.records import stream_records
from sparsa.io.writing import write

__all__ = ["AmbiguousFileWarning", "FileError", "read", "read_libsvm", "stream_libsvm", "stream_records", "write"]
