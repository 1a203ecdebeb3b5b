"""Prints `sparsa/compiler/loop/coefficients.py`. Needs mpmath.

Each polynomial interpolates its function at Chebyshev nodes, which is within a bit or two of the minimax fit.
"""

import mpmath
import numpy as np
from mpmath import mpf

TAIL_CENTER = 3


def exponential(r):
    return (mpmath.expm1(r) - r) / r**2 if abs(r) > 1e-20 else mpf(1) / 2


def logarithm(z):
    s = mpmath.sqrt(z)
    return (2 * mpmath.atanh(s) / s - 2) / z if z else mpf(2) / 3


def error_function(z):
    x = mpmath.sqrt(z)
    return (mpmath.erf(x) / x if z else 2 / mpmath.sqrt(mpmath.pi)) - 1


def normal_tail(u):
    x = TAIL_CENTER * (1 + u) / (1 - u)
    return mpmath.ncdf(-x) * mpmath.exp(x * x / 2) * (x + TAIL_CENTER)


def show(name, meaning, function, fits):
    print(f"\n# {meaning}\n{name} = {{")
    for bits, (interval, terms) in fits.items():
        rounded = [np.dtype(f"float{bits}").type(float(c)) for c in mpmath.chebyfit(function, interval, terms)[::-1]]
        print(f"    {bits}: ({', '.join(map(str, rounded))}),")
    print("}")


def main():
    mpmath.mp.dps = 60
    print('"""Polynomials by float width, lowest power first, from `tests/compiler/notation/fit_coefficients.py`."""')
    near_zero, squares = [-0.3467, 0.3467], [0, 0.02944]
    show(
        "EXPONENTIAL",
        "exp(r) = 1 + r + r^2 P(r), for |r| <= log(2) / 2",
        exponential,
        {32: (near_zero, 5), 64: (near_zero, 11)},
    )
    show(
        "LOGARITHM",
        "2 atanh(s) = 2 s + s^3 P(s^2), for |s| <= 3 - 2 sqrt(2)",
        logarithm,
        {32: (squares, 3), 64: (squares, 7)},
    )
    show("ERROR_FUNCTION", "erf(x) = x + x P(x^2), for |x| <= 1", error_function, {32: ([0, 1], 7), 64: ([0, 1], 12)})
    show(
        "NORMAL_TAIL",
        "Phi(-x) = exp(-x^2 / 2) P((x - c) / (x + c)) / (x + c), from zero until it underflows",
        normal_tail,
        {bits: ([-1, (end - TAIL_CENTER) / (end + TAIL_CENTER)], n) for bits, end, n in ((32, 15, 10), (64, 39, 24))},
    )
    print(f"NORMAL_TAIL_CENTER = {TAIL_CENTER}  # c")


if __name__ == "__main__":
    main()
