"""Reading and writing files: matrices, tensors, archives, edge lists and training examples."""

from sparsa.io.columns.table_stream import stream_table
from sparsa.io.file_errors import AmbiguousFileError, FileError
from sparsa.io.libsvm.reader import read_libsvm, stream_libsvm
from sparsa.io.reading import read
from sparsa.io.records import stream_records
from sparsa.io.writing import write

__all__ = [
    "AmbiguousFileError",
    "FileError",
    "read",
    "read_libsvm",
    "stream_libsvm",
    "stream_records",
    "stream_table",
    "write",
]

for _function in read, read_libsvm, stream_libsvm, stream_records, stream_table, write:
    _function.__module__ = "sparsa"  # so that a pickle names it there, wherever a later release defines it
