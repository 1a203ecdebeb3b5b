"""Python's operators, for tensors and traced values alike."""


class Arithmetic:
    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators, and not densify
