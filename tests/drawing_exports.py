"""Draws changes to exported programs, under a correct checksum. Each must be refused or run, and never crash.

python tests/drawing_exports.py FIRST COUNT
"""

import copy
import hashlib
import json
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from programs_to_export import PROGRAMS

import sparsa as sa

FIXTURES = Path(__file__).parent / "exporting" / "version1"
ENDLESS = "while", "solvers"  # a change may well keep their loops from ending


def opened(path):
    """The description and the arrays' bytes, as the manual specifies them."""
    contents = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", contents, 16)
    return json.loads(contents[64 : 64 + length]), contents[64 + length + -length % 64 :]


def sealed(description, data, version=1):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    body = text + bytes(-len(text) % 64) + bytes(data)
    fields = b"\x89SPARSA\n" + struct.pack("<QQQ", version, len(text), 64 + len(body))
    return fields + hashlib.sha256(fields + body).digest() + body


def places(tree):
    """Each container in it, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def kind(value):
    return type(value), type(value) is list and value[:1] in (["index"], ["number"])


def change(rng, description):
    """Mostly to something of the same type, since that gets furthest."""
    found = [(parent, key) for parent, key in places(description) if key != "name"]
    parent, key = found[rng.integers(len(found))]
    old, lot = parent[key], rng.random()
    if lot < 0.12:
        del parent[key]
    elif lot < 0.17:
        parent[key] = [None, -1, "n0", [], {}, 1.5, True][rng.integers(7)]
    elif type(old) is int and lot < 0.7:
        parent[key] = [old + 1, old - 1, 0, 2 * old, old + 64, 100_000, -old, 2**62, "n0", "n1"][rng.integers(10)]
    else:
        alike = [p[k] for p, k in found if kind(p[k]) == kind(old) and (k == key or rng.random() < 0.2)]
        parent[key] = copy.deepcopy(alike[rng.integers(len(alike))])


def draw(seed, path):
    """Says how it ended."""
    rng = np.random.default_rng(seed)
    name = rng.choice(list(PROGRAMS))
    description, data = opened(FIXTURES / f"{name.replace(' ', '_')}.sparsa")
    description["code"], data = [], bytearray(data)
    if data and rng.random() < 0.15:
        data[rng.integers(min(len(data), 1500))] = rng.integers(256)
    else:
        change(rng, description)
    path.unlink(missing_ok=True)
    path.write_bytes(sealed(description, data))
    try:
        loaded = sa.load(path)
    except sa.SparsaError:
        return "refused"
    try:
        if name not in ENDLESS:
            loaded(*PROGRAMS[name][2](rng, 6))
    except sa.SparsaError:
        return "raised"
    return "ran"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            print(seed, end=" ", flush=True)
            print(draw(seed, Path(folder, "changed.sparsa")))
