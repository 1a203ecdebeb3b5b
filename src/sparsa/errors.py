"""Errors. Each is a `SparsaError` and also the built-in class that a caller would expect."""

from numpy.linalg import LinAlgError


class SparsaError(Exception):
    """The base of every error that Sparsa raises."""


class SparsaValueError(SparsaError, ValueError):
    """An argument, expression, format or file holds something that is not allowed."""


class SparsaIndexError(SparsaError, IndexError):
    """An index or id is out of range."""


class SparsaTypeError(SparsaError, TypeError):
    """An argument has a type or dtype that is not allowed."""


class SparsaMemoryError(SparsaError, MemoryError):
    """A result or temporary would not fit in memory, and was not allocated."""


class CoordinateError(SparsaValueError, SparsaIndexError):
    """A stored coordinate lies outside its tensor's shape."""


class NestingError(SparsaValueError, RecursionError):
    """Arguments, functions or loops lie too deep inside each other."""


class ConvergenceError(SparsaValueError, ArithmeticError):
    """An iterative solver did not reach its tolerance."""


class SingularMatrixError(SparsaValueError, LinAlgError):
    """A triangular matrix has a zero on its diagonal."""


class ScheduleError(SparsaValueError):
    """A schedule step cannot be applied without changing the result."""


class StaleOperandError(SparsaError, RuntimeError):
    """An operand that a backward pass needs was changed in place after the forward pass."""


class MissingExtraError(SparsaError, ImportError):
    """An optional package is not installed. The message gives the command that installs it."""


class CompilerError(SparsaError, RuntimeError):
    """An IR failed verification. This is a fault in Sparsa, not in the caller's program."""
