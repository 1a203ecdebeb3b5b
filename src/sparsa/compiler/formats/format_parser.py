"""Reads the text of a format.

format = part ("+" part)* ["by" rule]
part   = name ["(" numbers ")"] | "(" variables ")" "->" "(" (digit ":" level),* ")"
digit  = atom ("+" | "-") atom | atom (("//" | "%") number)*
atom   = variable | "permuted" "(" variable ["," "window" "=" number] ")" | "clustered" "(" variable ")" | "(" digit ")"
"""

import dataclasses
import difflib
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

from sparsa.compiler.formats.composite_rules import RULES, Rule
from sparsa.compiler.formats.coordinates import Base, Clustered, Coordinate
from sparsa.compiler.formats.levels import INDEX_DTYPES, LEVEL_KINDS, Level
from sparsa.compiler.formats.names import FAMILIES, SPELLINGS, expand, family_levels
from sparsa.compiler.formats.validation import format_faults, part_fault
from sparsa.errors import SparsaValueError

_Item = TypeVar("_Item")
_TOKEN = re.compile(r"->|//|\w+|\S")
_LARGEST_NUMBER = 2**31 - 1
_DEEPEST_NESTING = 16


class Map(NamedTuple):
    """What makes one format: a level for each coordinate."""

    coordinates: tuple[Coordinate, ...]
    levels: tuple[Level, ...]

    @property
    def ndim(self) -> int:
        return len({coordinate.base for coordinate in self.coordinates})


class Sum(NamedTuple):
    """What makes a composite."""

    parts: tuple[Map, ...]
    rule: Rule


Description = Map | Sum | str  # a string is the name of a family, which has no rank yet


def describe(text: str) -> Description:
    return _Parser(text).format()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = re.sub(r"\s", " ", text)
        self.tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text)] + [("", len(text))]
        self.place = 0
        self.variables: list[str] = []

    def fail(self, cause: str, place: int | None) -> NoReturn:
        pointer = "" if place is None else f"\n    {' ' * self.tokens[place][1]}^"
        raise SparsaValueError(f"bad format: {cause}\n    {self.text}{pointer}")

    @property
    def next(self) -> str:
        return self.tokens[self.place][0]

    def accept(self, token: str) -> bool:
        found = self.next == token
        self.place += found
        return found

    def unexpected(self, wanted: str) -> NoReturn:
        self.fail(f"expected {wanted}, found {repr(self.next) if self.next else 'the end'}", self.place)

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.unexpected(repr(token))

    def word(self, wanted: str) -> str:
        if not (word := self.next).isidentifier():
            self.unexpected(wanted)
        self.place += 1
        return word

    def number(self, least: int = 1) -> int:
        if not (self.next.isdecimal() and len(self.next) <= 10 and least <= int(self.next) <= _LARGEST_NUMBER):
            self.unexpected(f"a whole number from {least} to {_LARGEST_NUMBER}")
        self.place += 1
        return int(self.tokens[self.place - 1][0])

    def bracketed(self, item: Callable[[], _Item]) -> list[_Item]:
        self.expect("(")
        items = []
        while not self.accept(")"):
            items.append(item())
            if not self.accept(",") and self.next != ")":
                self.unexpected("',' or ')'")
        return items

    def format(self) -> Description:
        parts = [(self.place, self.part())]
        while self.accept("+"):
            parts.append((self.place, self.part()))
        if len(parts) > 1 and self.next != "by":
            self.unexpected("'by' and the rule that partitions the entries")
        format = self.composite(parts) if self.accept("by") else parts[0][1]
        if self.next:
            self.unexpected("the end")
        return format

    def composite(self, written: list[tuple[int, Description]]) -> Sum:
        ndim = next((part.ndim for _, part in written if isinstance(part, Map)), 2)
        parts = []
        for place, part in written:
            if isinstance(part, Sum):
                self.fail("a part cannot be a composite itself", place)
            if isinstance(part, str):
                part = Map(tuple(Coordinate(Base(axis)) for axis in range(ndim)), family_levels(part, ndim))
            if part.ndim != ndim:
                self.fail(f"this part has {part.ndim} dimensions, and an earlier one has {ndim}", place)
            parts.append(part)
        place, rule = self.place, self.rule()
        if complaint := rule.complaint(len(parts), ndim):
            self.fail(complaint, place)
        if rule.axis >= ndim:
            self.fail(f"the parts have {ndim} dimensions, so there is no axis {rule.axis}", place)
        for number, ((place, _), part) in enumerate(zip(written, parts)):
            if fault := part_fault(*part, rule.block_of(number)):
                self.fail(fault, place)
        return Sum(tuple(parts), rule)

    def rule(self) -> Rule:
        if self.next not in RULES:
            self.unexpected(f"a rule ({', '.join(RULES)})")
        kind, numbers, axes = RULES[self.word("a rule")], [], [0]

        def argument() -> None:
            if self.accept("axis"):
                self.expect("=")
                axes.append(self.number(0))
            else:
                numbers.append(self.number(0))

        if self.next == "(":
            self.bracketed(argument)
        return kind(tuple(numbers), axes[-1])

    def part(self) -> Description:
        if self.next == "(":
            return self.map()
        place, name = self.place, self.word("a format's name, or a map such as (i, j) -> (i: dense, j: compressed)")
        name = name.lower()
        numbers = self.bracketed(lambda: self.number(int(name in ("bsr", "panels")))) if self.next == "(" else []
        if name in FAMILIES and not numbers:
            return name
        if text := expand(name, numbers):
            return describe(text)
        spellings = {spelling.partition("(")[0]: spelling for spelling in SPELLINGS}
        close = difflib.get_close_matches(name, spellings, 1)
        hint = f"did you mean {spellings[close[0]]}? " if close else ""
        self.fail(f"unknown name; {hint}The names are {', '.join(SPELLINGS)}", place)

    def map(self) -> Map:
        self.variables = []
        self.bracketed(self.declare)
        self.expect("->")
        written = self.bracketed(self.level_with_digit)
        # A dense level of one coordinate changes nothing, and without it bsr(1,1) is csr.
        kept = [(place, c, level) for place, c, level in written if c.modulus != 1 or level.stores_coordinates]
        places, coordinates, levels = zip(*kept) if kept else ((), (), ())
        for place, coordinate in zip(places, coordinates):
            if coordinate.modulus == 1:
                self.fail("a remainder by 1 is always zero, so there is nothing to store", place)
        for depth, cause in format_faults(self.variables, coordinates, levels):
            self.fail(cause, None if depth is None else places[depth])
        return Map(coordinates, levels)

    def declare(self) -> None:
        if self.next in self.variables:
            self.fail(f"two dimensions are called {self.next}", self.place)
        self.variables.append(self.word("a dimension's name"))

    def level_with_digit(self) -> tuple[int, Coordinate, Level]:
        place, coordinate = self.place, self.digit(0)
        self.expect(":")
        return place, coordinate, self.level()

    def digit(self, nesting: int) -> Coordinate:
        start, coordinate = self.place, self.atom(nesting)
        while self.next in ("//", "%"):
            place, divides = self.place, self.next == "//"
            self.place += 1
            number, (base, divisor, modulus) = self.number(), (coordinate.base, coordinate.divisor, coordinate.modulus)
            if modulus and modulus % number:
                self.fail(f"{number} does not divide {modulus}, so this is not a digit", place)
            if divides:
                divisor, modulus = divisor * number, modulus and modulus // number
            if divisor > _LARGEST_NUMBER:
                self.fail(f"a block is at most {_LARGEST_NUMBER} long", place)
            coordinate = Coordinate(base, divisor, modulus if divides else number)
        if self.next not in ("+", "-"):
            return coordinate
        sign = 1 if self.next == "+" else -1
        self.place += 1
        other = self.atom(nesting)
        if coordinate.base.permuted or other.base.permuted:
            self.fail("a permuted dimension cannot be in a sum or difference", start)
        if not (coordinate.is_plain and other.is_plain) or coordinate == other or self.next in ("//", "%", "+", "-"):
            self.fail("a sum or difference is of two different dimensions; cut it as in (j - i) // 4", start)
        return Coordinate(Base(coordinate.base.dimension, other.base.dimension, sign))

    def atom(self, nesting: int) -> Coordinate:
        if nesting < _DEEPEST_NESTING and self.accept("("):
            coordinate = self.digit(nesting + 1)
        elif self.next not in self.variables and self.accept("permuted"):
            self.expect("(")
            dimension, window = self.dimension(), None
            if self.accept(","):
                self.expect("window")
                self.expect("=")
                window = self.number()
            coordinate = Coordinate(Base(dimension, permuted=True, window=window))
        elif self.next not in self.variables and self.accept("clustered"):
            self.expect("(")
            coordinate = Coordinate(Clustered(self.dimension()))
        else:
            return Coordinate(Base(self.dimension()))
        self.expect(")")
        return coordinate

    def dimension(self) -> int:
        if self.next not in self.variables:
            self.unexpected(f"one of the dimensions ({', '.join(self.variables)})")
        return self.variables.index(self.word("a dimension"))

    def level(self) -> Level:
        if self.next not in LEVEL_KINDS:
            self.unexpected(f"a level kind ({', '.join(LEVEL_KINDS)})")
        kind = LEVEL_KINDS[self.word("a level kind")]
        defaults = {field.name: field.default for field in dataclasses.fields(kind) if kind.stores_coordinates}
        options: dict[str, int] = {}

        def option() -> None:
            if self.next not in defaults:
                takes = f"the options {', '.join(defaults)}" if defaults else "no options"
                self.fail(f"{kind.keyword} takes {takes}", self.place)
            if self.next in options:
                self.fail(f"{self.next} is given twice", self.place)
            name = self.word("an option")
            if defaults[name] is False:
                options[name] = True
                return
            self.expect("=")
            options[name] = self.number()
            if name == "index" and options[name] not in INDEX_DTYPES:
                self.fail(f"an index has 8, 16, 32 or 64 bits, not {options[name]}", self.place - 1)

        if self.next == "(":
            self.bracketed(option)
        return kind(**options)
