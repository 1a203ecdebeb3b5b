"""Draws tables and ways of saving them, and compares `stream_table` with the cells that were written.

python tests/drawing_tables.py FIRST COUNT
"""

import csv
import gzip
import io
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import sparsa as sa
from sparsa.io.columns import delimited, parquet

WORDS = "", " ", "a", "A", " a ", "Zürich", "東京", "x,y", "x;y", 'say "hi"', '5"', "two\nlines", "NA", str(2**64 - 1)
WORDS += "17", "17.0", "-3.0 ", ".0", "-.0", "v1.0", "1.0.0", "1.00"


def bucket(cell, buckets):
    if not (text := re.sub(r"^(-?[0-9]*)(?<=.)\.0$", r"\1", cell.strip()).encode()):
        return -1
    state = 0xCBF29CE484222325
    for byte in text:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    for factor in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
        state = (state ^ state >> 33) * factor % 2**64
    return (state ^ state >> 33) % buckets


def check(seed, folder):
    draw = random.Random(seed)
    rows, numeric, categorical = draw.randint(1, 60), draw.randint(0, 3), draw.randint(1, 3)
    columns = {"y": [float(draw.randint(-1, 2)) for _ in range(rows)], "w": [draw.random() for _ in range(rows)]}
    columns |= {f"n{k}": [draw.choice([None, draw.gauss(0, 1e3)]) for _ in range(rows)] for k in range(numeric)}
    words = draw.choice([WORDS, [word for word in WORDS if not set(word) & set(',;"\n')]])  # or none needs quotes
    columns |= {f"c{k}": draw.choices(words, k=rows) for k in range(categorical)}
    names, path, has_header = draw.sample(list(columns), len(columns)), Path(folder) / "table", draw.random() < 0.7
    header, options = [draw.choice([str.upper, str.lower])(name) for name in names], {}
    if draw.random() < 0.2:
        pyarrow.parquet.write_table(pa.table([columns[name] for name in names], header), path, row_group_size=17)
    else:
        text, delimiter = io.StringIO(), draw.choice(",;|\t")
        quoting, ending = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), draw.choice(["\n", "\r\n"])
        writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        for row in [header] * has_header + list(zip(*(columns[name] for name in names))):
            if draw.random() < 0.1:
                text.write(draw.choice(["", "  ", delimiter * (len(names) - 1)]) + ending)
            writer.writerow(row)
        content = text.getvalue().removesuffix(draw.choice(["", ending]))
        content = content.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
        path.write_bytes(gzip.compress(content) if draw.random() < 0.2 else content)
    key = str if has_header and draw.random() < 0.7 else names.index
    for role, letter in ("numeric", "n"), ("categorical", "c"):
        options[role] = [key(name) for name in columns if name[0] == letter]
    buckets, size = [draw.choice([1, 1000, 2**63 - 1]) for _ in range(categorical)], draw.randint(1, 70)
    with (
        mock.patch.object(delimited, "BLOCK_BYTES", draw.randint(500, 900)),
        mock.patch.object(parquet, "BLOCK_ROWS", 9),
    ):
        options |= {"label": key("y"), "weight": key("w"), "buckets": buckets, "missing": -7, "dtype": "float64"}
        batches = list(sa.stream_table(path, size, **options))
    assert [len(batch.ids) for batch in batches] == [min(size, rows - start) for start in range(0, rows, size)]
    values, ids, labels, weights = map(np.concatenate, zip(*batches))
    assert values.T.tolist() == [[-7 if x is None else x for x in columns[f"n{k}"]] for k in range(numeric)]
    assert ids.T.tolist() == [[bucket(cell, buckets[k]) for cell in columns[f"c{k}"]] for k in range(categorical)]
    assert labels.tolist() == columns["y"] and np.array_equal(weights, np.float32(columns["w"]))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                check(seed, folder)
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
    print(f"{count} draws agree")
