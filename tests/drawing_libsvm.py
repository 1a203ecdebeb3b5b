"""Draws LIBSVM text, sound and damaged, and compares `read_libsvm` with a plain reading of the grammar.

`python tests/drawing_libsvm.py 0 100000` runs those seeds.
"""

import math
import random
import re
import struct
import sys
import tempfile
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np

from sparsa.errors import SparsaError
from sparsa.io import read_libsvm
from sparsa.io.libsvm import blocks

NUMBER = re.compile(rb"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
SPLICES = [
    *(bytes([byte]) for byte in b"0019 \t\n\r:::,,..--+eE#qdn\0\x0b\x1f\x7f\x80\xba\xff"),
    b"qid:",
    b"-1",
    b"9" * 20,
]
SPLICES += [b" #N/A", b".#INF", b"inf", b"0" * 40, b"e400", b"e-400", b":0", b"e" + b"9" * 19]


def draw_number(rng):
    """A float's text, often one that is hard to round."""
    anywhere = struct.unpack("d", rng.randbytes(8))[0]
    double = rng.choice([anywhere if math.isfinite(anywhere) else 0.0, rng.gauss(0, 1) * 10 ** rng.randint(-8, 18)])
    kind = rng.randrange(8)
    if kind == 0:
        return repr(double)
    if kind == 1:
        return f"{double:.{rng.randrange(30)}{rng.choice('eEgf')}}"
    if kind in (2, 3):  # at or beside the midpoint of two floats
        with localcontext(prec=1200):
            middle = (Decimal(double) + Decimal(math.nextafter(double, 0))) / 2
            return f"{middle:.{rng.choice([15, 16, 17, 18, 19, 20, 25, 40, 800])}e}"
    if kind == 4:
        return str(2 ** rng.randint(50, 70) + rng.randint(-5, 5) * 2 ** rng.randrange(12)) + rng.choice(["", ".0"])
    if kind == 5:
        return rng.choice(["1", "0", "-0", "+1", "1.", ".5", "nan", "-inf", "Infinity", "1D2", "0e999", "5e-324"])
    whole, decimals = ("".join(rng.choices("0001234567899", k=rng.randrange(14))) for _ in range(2))
    exponent = rng.choice(["", "", f"e{rng.randint(-30, 30)}", f"E{rng.randint(-345, 320):+04}"])
    return f"{rng.choice(['', '-', '+'])}{whole or 0}.{decimals}{exponent}"


def draw_line(rng):
    def feature():
        id = rng.randrange(rng.choice([8, 1000, 2**31 + 5, 2**63 - 1]))
        value = draw_number(rng) if rng.random() < 0.3 else str(rng.randrange(100) / 4)
        return rng.choice([f"{id}:{value}"] * 5 + [f"{id}", f"{rng.randrange(40)}:{id}:{value}", "-1", "-1:0.0"])

    comma = rng.choice([",", ",", ", "])
    words = [comma.join(rng.choice(["1", "-1", "0", draw_number(rng)]) for _ in range(rng.choice([0, 1, 1, 1, 3])))]
    words += [f"qid:{rng.randrange(99)}"] * (rng.random() < 0.2)
    words += [feature() for _ in range(rng.randrange(7))]
    words += ["# 3:4 \xe9"] * (rng.random() < 0.2)
    return (rng.choice([" ", " ", "\t", "   "]).join(words) + rng.choice(["\n", "\n", " \n", "\r\n", "\n\n"])).encode()


def draw_text(rng):
    text = bytearray(b"".join(draw_line(rng) for _ in range(rng.randint(1, 12))))
    for _ in range(rng.choice([0, 0, 1, 1, 2, 5])):
        start = rng.randrange(len(text) + 1)
        text[start : start + rng.choice([0, 0, 1, 3])] = rng.choice([*SPLICES, b"", rng.randbytes(1)])
    return bytes(text[: rng.randrange(len(text) + 1)] if rng.random() < 0.2 else text)


def number(word):
    if not NUMBER.fullmatch(word):
        raise ValueError(word)
    return float(word.lower().replace(b"d", b"e"))


def whole(word):
    if not re.fullmatch(rb"\+?\d+", word) or int(word) >= 2**63:
        raise ValueError(word)
    return int(word)


def has_tabbed_labels(line):
    """Whether a tab comes between one label and a bare id, and a feature with a value follows."""
    before, colon, _ = line.partition(b"#")[0].partition(b":")
    label, _, rest = before.lstrip(b" \t").partition(b"\t")
    second = re.split(rb"[ \t]", rest.lstrip(b"\t"))
    return bool(colon) and label.split() == [label] and b"," not in label and second[0].isdigit() and len(second) > 1


def expected_row(line):
    line = re.sub(rb"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!)|\.#[IQSJ]", b"?", line)
    if not (words := re.sub(rb",\s*", b",", line.partition(b"#")[0]).split()):
        return None
    for place in reversed(range(len(words) - 1)):  # a value may stand apart from its colon
        if words[place].endswith(b":") and b":" not in words[place + 1]:
            words[place : place + 2] = [words[place] + words[place + 1]]
    labels, entries = () if b":" in words[0] else tuple(map(number, words.pop(0).split(b","))), {}
    if words and words[0].startswith(b"qid:"):
        query = words.pop(0)[4:]
        if not abs(number(query)) < 2**64 or re.search(rb"(?i)[de][+-]?0*[1-9]\d{18}", query):
            raise ValueError(query)
        exact = Decimal(query.decode().lower().replace("d", "e"))
        if exact != exact.to_integral_value() or not -(2**63) <= exact < 2**63:
            raise ValueError(query)
    for word in words:
        parts = word.split(b":")
        if len(parts) == 3:
            whole(parts.pop(0))
        id, value = parts if len(parts) > 1 else (word, None)
        if id != b"-1" or (value is not None and number(value) != 0):
            entries.setdefault(whole(id), []).append(1.0 if value is None else number(value))
    return labels, entries


def expected(text):
    """The rows, or else the number of the first bad line."""
    rows = []
    for line_number, line in enumerate(re.split(rb"\r\n|\n|\r", text), 1):
        try:
            rows += filter(None, [expected_row(line)])
        except ValueError:
            return line_number
    return rows


def check(seed, path):
    """Whether the drawn text was sound."""
    rng = random.Random(seed)
    path.write_bytes(text := draw_text(rng))
    rows, usual = expected(text), blocks.BLOCK_BYTES
    is_ambiguous = any(map(has_tabbed_labels, re.split(rb"[\r\n]", text)))
    blocks.BLOCK_BYTES = rng.choice([1, 7, 50, usual, usual, usual])
    try:
        X, y = read_libsvm(path, zero_based=True, multilabel=True, dtype="float64", header=False, bare_ids=True)
    except SparsaError as error:
        assert isinstance(error, ValueError), (seed, text, error)
        if is_ambiguous and "could be labels or ids" in str(error):
            return False
        is_too_wide = "64 bits can count" in str(error) and str(2**63 - 1).encode() in text
        assert f"line {rows} (" in str(error) or is_too_wide, (seed, text, error)
        return False
    finally:
        blocks.BLOCK_BYTES = usual
    assert not is_ambiguous, (seed, text)
    assert not isinstance(rows, int), (seed, text, rows)
    assert repr(y) == repr([labels for labels, _ in rows]), (seed, text)
    entries = [(row, id, values) for row, (_, found) in enumerate(rows) for id, values in sorted(found.items())]
    assert X.coords.T.tolist() == [[row, id] for row, id, _ in entries], (seed, text)
    for actual, (_, _, values) in zip(X.values.tolist(), entries):
        if len(values) <= 2:  # a longer sum depends on its order
            assert repr(actual) == repr(sum(values[1:], values[0])), (seed, text, actual, values)
        elif math.isfinite(size := sum(map(abs, values))):
            assert np.isclose(actual, sum(values), rtol=0, atol=1e-14 * size), (seed, text)
    return True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [check(seed, Path(folder) / "drawn.svm") for seed in range(*map(int, sys.argv[1:]))]
    print(f"{sum(outcomes)} texts read alike, and {outcomes.count(False)} refused at the same line")
