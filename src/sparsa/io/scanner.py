"""Loop code that reads numbers from text, eight digits at a time.

A float whose digits and power of ten are both exact in float64 takes one division, as Clinger showed. Others are
rounded by Eisel and Lemire's method: multiply the digits by 128 bits of the power, and accept the result if the error
of that product cannot change it. The rest are left to the caller, as is any mistake.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    Constant,
    Expression,
    Load,
    Operation,
    Symbol,
    as_index,
    cast,
    equal,
    not_equal,
    reinterpret,
    select,
    unary,
)
from sparsa.compiler.loop.types import FLOAT64, UINT8, UINT32, UINT64, Type

_VECTOR_BYTES = 32
PADDING = b" " * _VECTOR_BYTES  # must follow the text's last newline, since words and vectors are read whole
_UINT128 = Type("uint", 128)
_EACH_BYTE = 0x0101010101010101
_MOST_DIGITS = 19  # that always fit in 64 bits
_LEAST_POWER, _GREATEST_POWER = -342, 308
_INTEGER_POWERS, _EXACT_POWERS = 9, 23


@functools.cache
def powers_of_ten() -> np.ndarray[Any, Any]:
    """Small powers as integers; those that float64 holds; then the leading 128 bits of each power, in two words."""
    words = [10**power for power in range(_INTEGER_POWERS)]
    words += np.array([float(10**power) for power in range(_EXACT_POWERS)]).view(np.uint64).tolist()
    for power in range(_LEAST_POWER, _GREATEST_POWER + 1):
        scaled = (10**power << 128) if power >= 0 else (1 << 1300) // 10**-power
        words += divmod(scaled >> (scaled.bit_length() - 128), 1 << 64)
    return np.array(words, np.uint64)


def _matches(text: Expression, position: Expression, test: Callable[[Expression], Expression]) -> Expression:
    """One bit for each byte of a vector."""
    return Operation(UINT32, "reinterpret", (test(Load(UINT8.vector(_VECTOR_BYTES), text, position, TRUE)),))


def _is_newline(letters: Expression) -> Expression:
    return equal(letters, ord("\n"))


@Routine
def count_lines(builder: Builder, text: routine.Array) -> Expression:
    """The newlines in a text that ends in `PADDING`."""
    total = builder.variable(0, "total")
    with builder.loop(0, text.length - len(PADDING), _VECTOR_BYTES) as position:
        builder.assign(total, total + as_index(unary("count_ones", _matches(text.data, position, _is_newline))))
    return total


class Scanner:
    """A cursor that only `skip_line` moves past a newline. What it cannot read sets `failed`."""

    def __init__(self, builder: Builder, text: Expression, start: Expression, powers: Expression) -> None:
        self.builder, self._text, self._powers = builder, text, powers
        self.cursor = builder.variable(start, "cursor")
        self.failed = builder.variable(FALSE, "failed")

    def at(self, letters: str, ahead: int = 0) -> Expression:
        """Whether the next byte is one of these."""
        found = FALSE
        for letter in letters:
            found |= equal(self._text[self.cursor + ahead], ord(letter))
        return found

    def at_word(self, word: bytes, any_case: bool = False) -> Expression:
        """Whether these bytes, at most eight, come next."""
        bits = self._word() | 0x20 * _EACH_BYTE if any_case else self._word()
        return equal(bits & (1 << 8 * len(word)) - 1, int.from_bytes(word, "little"))

    def advance(self, count: Expression | int) -> None:
        self.builder.assign(self.cursor, self.cursor + as_index(count))

    def take(self, letters: str) -> Expression:
        """Passes the next byte if it is one of these, and says whether it was."""
        found = self.builder.let(self.at(letters), "found")
        with self.builder.when(found):
            self.advance(1)
        return found

    def skip_blanks(self) -> None:
        with self.builder.repeat(self.at(" \t")):
            self.advance(1)

    def skip_line(self) -> None:
        self.builder.assign(self.cursor, self.find(_is_newline) + 1)

    def token_end(self) -> Expression:
        """Where the next space or control character is."""
        return self.find(lambda letters: letters <= ord(" "))

    def find(self, test: Callable[[Expression], Expression]) -> Expression:
        """Where the next byte is that passes the test, which a newline must."""
        builder = self.builder
        position = builder.variable(self.cursor, "position")
        with builder.repeat():
            found = builder.let(_matches(self._text, position, test), "found")
            builder.assign(position, position + as_index(unary("trailing_zeros", found)))
            builder.leave(not_equal(found, 0))
        return builder.let(position, "end")

    def fail_if(self, condition: Expression) -> None:
        self.builder.assign(self.failed, self.failed | condition)

    def whole_number(self) -> Expression:
        """Reads digits with no sign, whose value is below 2^63."""
        total = self.builder.variable(Constant(UINT64, 0), "total")
        count = self._digits(total)
        self.fail_if(equal(count, 0) | (count > _MOST_DIGITS) | (as_index(total) < 0))
        return self.builder.let(as_index(total), "whole")

    def real_number(self) -> Expression:
        """Reads a float64 in C's decimal notation."""
        builder = self.builder
        is_negative = builder.let(self.at("-"), "is_negative")
        self.advance(as_index(self.at("+-")))
        start, mantissa = builder.let(self.cursor, "start"), builder.variable(Constant(UINT64, 0), "mantissa")
        first, second = (builder.let(cast(self._text[start + ahead], UINT64) - ord("0")) for ahead in (0, 1))

        def one_digit() -> None:
            builder.assign(mantissa, first)
            self.advance(1)

        builder.branch((first < 10) & (second >= 10), one_digit, lambda: self._digits(mantissa))
        whole_digits, decimals = builder.let(self.cursor - start), builder.variable(0, "decimals")
        with builder.when(self.take(".")):
            builder.assign(decimals, self._digits(mantissa))
        magnitude = builder.variable(Constant(FLOAT64, 0.0), "magnitude")

        def finite() -> None:
            dropped = builder.variable(0, "dropped")
            with builder.when(whole_digits + decimals > _MOST_DIGITS):
                self._keep_leading_digits(start, mantissa, dropped)
            power = builder.let(self._exponent() + dropped - decimals, "power")
            divisor = reinterpret(self._powers[_INTEGER_POWERS - power], FLOAT64)

            def rounded() -> None:
                with builder.when(not_equal(mantissa, 0)):
                    builder.assign(magnitude, self._rounded(mantissa, power, dropped > 0))

            is_exact = (mantissa < 2**53) & (cast(-power, UINT64) < _EXACT_POWERS)
            builder.branch(is_exact, lambda: builder.assign(magnitude, cast(mantissa, FLOAT64) / divisor), rounded)

        def named() -> None:
            is_nan = builder.let(self.at_word(b"nan", any_case=True))
            is_known = builder.let((is_nan | self.at_word(b"inf", any_case=True)) & equal(self.cursor, start))
            builder.assign(magnitude, select(is_nan, Constant(FLOAT64, math.nan), math.inf))
            self.advance(select(is_known, 3, 0))
            self.fail_if(~is_known)

        builder.branch(whole_digits + decimals > 0, finite, named)
        return builder.let(select(is_negative, -magnitude, magnitude), "number")

    def _word(self) -> Expression:
        """The next eight bytes, the first in the lowest bits. Loaded as a vector, they need no alignment."""
        return Operation(UINT64, "reinterpret", (Load(UINT8.vector(8), self._text, self.cursor, TRUE),))

    def _digits(self, total: Symbol) -> Expression:
        """Appends a run of digits to `total`, which may wrap around, and gives their number."""
        builder = self.builder
        start = builder.let(self.cursor, "start")
        with builder.repeat():
            word = builder.let(self._word() ^ ord("0") * _EACH_BYTE, "word")
            above_nine = (word | word + 0x76 * _EACH_BYTE) & 0x80 * _EACH_BYTE
            count = builder.let(unary("trailing_zeros", above_nine) >> 3, "count")
            # Shifting out all that follows the digits leaves leading zeros. One shift by 64 would be undefined.
            half_shift = builder.let(32 - 4 * count)
            ones = word << half_shift << half_shift
            pairs = (ones * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
            fours = (pairs * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
            builder.assign(total, total * self._powers[count] + (fours * (10000 << 32 | 1) >> 32))
            self.advance(count)
            builder.leave(count < 8)
        return builder.let(self.cursor - start, "digits")

    def _keep_leading_digits(self, start: Expression, mantissa: Symbol, dropped: Symbol) -> None:
        builder = self.builder
        builder.assign(mantissa, 0)
        with builder.loop(start, self.cursor) as position:
            with builder.when(not_equal(self._text[position], ord("."))):
                digit = cast(self._text[position], UINT64) - ord("0")
                has_room = builder.let(mantissa < 10 ** (_MOST_DIGITS - 1))
                builder.assign(mantissa, select(has_room, mantissa * 10 + digit, mantissa))
                builder.assign(dropped, dropped + as_index(~has_room))

    def _exponent(self) -> Expression:
        builder = self.builder
        exponent = builder.variable(0, "exponent")
        with builder.when(self.take("eE")):
            is_negative = builder.let(self.at("-"))
            self.advance(as_index(self.at("+-")))
            size = self.whole_number()
            self.fail_if(size > 0xFFFF)
            builder.assign(exponent, select(is_negative, -(size & 0xFFFF), size & 0xFFFF))
        return exponent

    def _rounded(self, mantissa: Expression, power: Expression, is_cut: Expression) -> Expression:
        """The float64 nearest to `mantissa * 10^power`, where more digits follow the mantissa if it `is_cut`."""
        let = self.builder.let
        is_listed = let((power >= _LEAST_POWER) & (power <= _GREATEST_POWER))
        listed = let(select(is_listed, power, 0), "listed")
        slot = _INTEGER_POWERS + _EXACT_POWERS + 2 * (listed - _LEAST_POWER)
        zeros = let(unary("leading_zeros", mantissa), "zeros")
        wide = let(cast(mantissa << zeros, _UINT128))
        high, low = (wide * cast(self._powers[slot + half], _UINT128) for half in (0, 1))
        product = let((high + (low >> 64)) >> 1, "product")  # halved, so that what is added cannot overflow
        is_long = let(cast(product >> 126, UINT64), "is_long")

        def significand(bound: Expression) -> Expression:
            return let(((cast(bound >> 64, UINT64) >> (8 + is_long)) + 1) >> 1, "significand")

        # The true product lies strictly between these bounds. So a tie, too, rounds in two ways.
        lost_digits = cast(select(is_cut, Constant(UINT64, 1) << zeros, 0), _UINT128) << 63
        least, greatest = significand(product - 1), significand(product + 2 + lost_digits)
        # 217706 / 2^16 is the binary logarithm of ten, closely enough for every listed power.
        biased = let((217706 * listed >> 16) + 63 + 1023 + as_index(is_long) - as_index(zeros), "biased")
        self.fail_if(~is_listed | not_equal(least, greatest) | (biased < 1) | (biased > 2045))
        return reinterpret((cast(biased - 1, UINT64) << 52) + least, FLOAT64)
