"""The shorthand names of formats, and the text that each stands for."""

import re

from sparsa.compiler.formats.levels import Compressed, Dense, Level, Singleton

# The names that hold at any rank: the first level, and each later one.
FAMILIES: dict[str, tuple[Level, Level]] = {
    "dense": (Dense(), Dense()),
    "row_sparse": (Compressed(), Dense()),
    "csf": (Compressed(), Compressed()),
    "coo": (Compressed(nonunique=True), Singleton()),
}
FIXED_NAMES = {
    "csr": "(i, j) -> (i: dense, j: compressed)",
    "csc": "(i, j) -> (j: dense, i: compressed)",
    "dcsr": "(i, j) -> (i: compressed, j: compressed)",
    "dcsc": "(i, j) -> (j: compressed, i: compressed)",
    "ell": "(i, j) -> (i: dense, j: fixed)",
    "dia": "(i, j) -> (j - i: compressed, j: dense)",
    "clustered": "(i, j) -> (clustered(i): dense, clustered(j): compressed)",
    "hyb": "ell + csr by leading",
}
SPELLINGS = [
    *FAMILIES,
    *FIXED_NAMES,
    "bsr(rows,columns)",
    "hyb(width)",
    "bucketed(length,...)",
    "panels(rows)",
    "nc16n4c",
]


def family_levels(family: str, ndim: int) -> tuple[Level, ...]:
    first, later = FAMILIES[family]
    return (first, *[later] * (ndim - 1))[:ndim]


def expand(name: str, numbers: list[int]) -> str | None:
    """The text of a name with its arguments, or None if there is no such name."""
    if not numbers and (match := re.fullmatch(r"nc([1-9]\d{0,8})n([1-9]\d{0,8})c", name)):
        n, c = match.groups()
        return f"(n, c) -> (n // {n}: dense, c // {c}: dense, n % {n}: dense, c % {c}: dense)"
    if not numbers:
        return FIXED_NAMES.get(name)
    if name == "bsr" and len(numbers) == 2:
        rows, columns = numbers
        return f"(i, j) -> (i // {rows}: dense, j // {columns}: compressed, i % {rows}: dense, j % {columns}: dense)"
    if name == "panels" and len(numbers) == 1:
        return f"(i, j) -> (i // {numbers[0]}: dense, j: grouped, i % {numbers[0]}: compressed(index=8))"
    if name == "hyb" and len(numbers) == 1:
        return f"ell + csr by leading({numbers[0]})"
    if name == "bucketed":
        buckets = "(i, j) -> (i: compressed, j: fixed) + " * len(numbers)
        return f"{buckets}dcsr by row_length({', '.join(map(str, numbers))})"
    return None
