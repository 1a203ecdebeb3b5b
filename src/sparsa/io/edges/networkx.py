"""What NetworkX writes beside plain edge lists: a dict of attributes after each edge, and adjacency lists."""

import re
from collections.abc import Callable

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import CoordinateError, SparsaValueError
from sparsa.io.contents import Entries, Request
from sparsa.io.edges import roles
from sparsa.io.table import Column, line_blocks, load_strictly, parse_cell
from sparsa.io.text import Line, Text, uncommented
from sparsa.storage.checks import LARGEST_SIZE

ADJACENCY_BANNER = re.compile(rb"#[^\n]*+\n# GMT [^\n]*+\n#")
_WITH_ATTRIBUTES = re.compile(r"""[^\s,;|{]+[\s,;|]+[^\s,;|{]+[\s,;|]+\{(?:\}|['"\d])""")
# A piece of a dict's text that hides any keys inside it: a string, an inner dict, or one other character.
_PIECE = rb"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|\{[^{}\n]*+\}|[^{}'"\n])"""
_VALUE = rb"(?:np\.\w+\()?([^\s,(){}]++)\)?(?=[,}])"  # NumPy 2 prints its numbers as "np.float64(0.5)"
_NUMERIC_KEY = re.compile(rb"[{ ]'([^'\n]*+)': (?:np\.\w+\()?(-?\.?\d[\d.e+-]*+)")


def has_attributes(row: Line) -> bool:
    """Whether a row is two nodes and a dict, as `write_edgelist` has it by default."""
    return _WITH_ATTRIBUTES.match(row.content.strip()) is not None


def weight_key(text: Text, first: Line, request: Request) -> str | None:
    """The attribute that holds the weights, if any does."""
    text.read_rest()
    if request.columns is not None:
        ends, key = set(request.columns[:2]), next(iter(request.columns[2:]), None)
        key = "weight" if key == 2 else key
        if ends != {0, 1} or not (key is None or f"{key!r}: ".encode() in text.data):
            raise text.error(first, "its nodes are columns 0 and 1, and a weight is the name of one of its attributes")
        return None if key is None else str(key)
    if b"'weight': " in text.data:
        return "weight"
    samples = {key.decode(): cell.decode() for key, cell in dict(_NUMERIC_KEY.findall(text.data, first.start)).items()}
    for key in sorted(samples):
        if roles.could_be_weight(key, roles.numbers_in([samples[key]])):
            choices = f'columns=(0, 1, "{key}") if it is, or else columns=(0, 1)'
            raise text.ambiguity(first, f"the attribute {key!r} may or may not be the weight; pass {choices}")
    return None


def dicts_as_weights(key: str | None) -> Callable[[bytes], bytes]:
    """Rewrites lines with each dict replaced by one of its values, or by 1 where it has none, as NetworkX would."""
    mark = re.escape(f"{key or 'weight'!r}: ".encode())
    with_key = re.compile(rb"\{%b*?%b%b%b*+\}" % (_PIECE, mark, _VALUE, _PIECE))
    without_key = re.compile(rb"\{(?:(?!%b)%b)*+\}[ \t]*+$" % (mark if key else b"\n", _PIECE), re.MULTILINE)
    return lambda block: with_key.sub(rb"\1", without_key.sub(b"1", block))


def _nodes_and_lines(text: Text, offset: int, block: bytes, base: int) -> tuple[Array, Array]:
    """Every node in some lines of an adjacency list, and whether each comes first on its line."""
    block = uncommented(block).replace(b",", b" ")
    letters = np.frombuffer(b"\n" + block, np.uint8)
    is_blank = letters <= ord(" ")
    lines = np.cumsum(letters == ord("\n"))[np.flatnonzero(is_blank[:-1] & ~is_blank[1:])] - 1
    if not len(lines):
        return np.empty(0, np.int64), np.empty(0, bool)
    nodes = load_strictly([block.replace(b"\n", b" ")], np.int64) if block.isascii() else None
    if nodes is None or len(nodes) != len(lines):
        words, parsed = re.findall(rb"[^\0- ]+", block), []
        for word, line in zip(words, lines.tolist()):
            try:
                parsed.append(parse_cell(word.decode(), Column("node", "integer")))
            except ValueError as error:
                raise SparsaValueError(f"{text.place(offset, line)}: {error}") from None
        nodes = np.array(parsed, np.int64)
    if (outside := (nodes < base) | (nodes == LARGEST_SIZE)).any():
        place = text.place(offset, int(lines[outside.argmax()]))
        raise CoordinateError(f"{place}: the node {nodes[outside.argmax()]} is not between {base} and 2^63 - 2")
    return nodes - base, np.diff(lines, prepend=-1) > 0


def parse_adjacency(text: Text, request: Request) -> Entries:
    """On each line a node, and then the targets of its edges."""
    text.read_rest()
    [base] = request.bases(text.name, 1, default=0)
    parts = [_nodes_and_lines(text, offset, block, base) for offset, block in line_blocks(text.data, 0)]
    if not parts:
        raise text.error(None, "the file holds no nodes")
    nodes, is_source = map(np.concatenate, zip(*parts))
    sources, size = nodes[is_source][np.cumsum(is_source) - 1], int(nodes.max(initial=-1)) + 1
    return Entries([sources[~is_source], nodes[~is_source]], None, (size, size))
