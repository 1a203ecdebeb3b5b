"""Python's operators and NumPy's methods, for tensors and traced values alike."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from sparsa.errors import SparsaTypeError

# The operators, by name. They need `Tensor`, which needs this class, so they enter themselves here.
OPERATORS: dict[str, Callable[..., Any]] = {}
CURRENT_TRACE: ContextVar[Any] = ContextVar("sparsa_trace", default=None)  # here for the same reason


def is_asked_by_scipy() -> bool:
    """For `__array__`. SciPy's operators defer to ours only if they get an opaque object from it."""
    caller = sys._getframe(2)
    return caller.f_globals.get("__name__", "").startswith("scipy.sparse._") and caller.f_code.co_name != "__init__"


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *others: OPERATORS[name](self, *others)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: OPERATORS[name](other, self)


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    """`A == None` and `A in [..., "text"]` are False, not errors."""
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else OPERATORS[name](self, other)
    )


def _require_none(keywords: dict[str, Any]) -> None:
    """`np.sum(A)` passes `dtype=None` and `out=None`."""
    for name, value in keywords.items():
        if name not in ("dtype", "out") or value is not None:
            raise SparsaTypeError(f"a tensor's reductions take axis, keepdims and stored, and not {name}")


class _Absent:
    """A name that SciPy's users try first, which says what to use instead. A `__getattr__` would slow every call."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"a tensor has no attribute {self.name!r}; use {self.advice}")


class Arithmetic:
    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators, and not densify
    __array_priority__ = 1000.0  # and SciPy

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __neg__, __pos__, __abs__, __invert__ = map(_forward, ("negative", "positive", "abs", "invert"))
    __lt__, __le__, __gt__, __ge__ = map(_forward, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __hash__ = object.__hash__
    __rmatmul__ = _reflected("matmul")

    toarray, todense = _Absent("to_numpy()"), _Absent("to_numpy()")
    tocsr, tocsc, tocoo = (_Absent(f'asformat("{name}"), or to_scipy()') for name in ("csr", "csc", "coo"))
    indptr, indices, nonzero = (_Absent("coords, or to_scipy()") for _ in range(3))
    data, multiply, diagonal = _Absent("values"), _Absent("A * B"), _Absent('sa.einsum("ii->i", A)')

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if not isinstance(vars(Arithmetic).get(name), _Absent)]

    def __matmul__(self, other: Any) -> Any:
        return OPERATORS["matmul"](self, other)

    def dot(self, other: Any) -> Any:
        """The same as `self @ other`."""
        return OPERATORS["matmul"](self, other)

    def sum(self, axis: Any = None, keepdims: bool = False, stored: bool = False, **unused: None) -> Any:
        """See `sparsa.sum`."""
        _require_none(unused)
        return OPERATORS["sum"](self, axis, keepdims, stored)

    def mean(self, axis: Any = None, keepdims: bool = False, stored: bool = False, **unused: None) -> Any:
        """See `sparsa.mean`."""
        _require_none(unused)
        return OPERATORS["mean"](self, axis, keepdims, stored)

    def max(self, axis: Any = None, keepdims: bool = False, stored: bool = False, **unused: None) -> Any:
        """See `sparsa.max`."""
        _require_none(unused)
        return OPERATORS["max"](self, axis, keepdims, stored)

    def min(self, axis: Any = None, keepdims: bool = False, stored: bool = False, **unused: None) -> Any:
        """See `sparsa.min`."""
        _require_none(unused)
        return OPERATORS["min"](self, axis, keepdims, stored)

    def conj(self) -> Any:
        """The complex conjugate."""
        return OPERATORS["conj"](self)
