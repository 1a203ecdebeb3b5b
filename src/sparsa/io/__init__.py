"""Reading and writing files: matrices, tensors, archives, edge lists and training examples."""

from sparsa.io.errors import AmbiguousFileError, FileError
from sparsa.io.libsvm.reading import read_libsvm, stream_libsvm
from sparsa.io.reading import read
from sparsa.io.records import stream_records
from sparsa.io.writing import write

__all__ = ["AmbiguousFileError", "FileError", "read", "read_libsvm", "stream_libsvm", "stream_records", "write"]
