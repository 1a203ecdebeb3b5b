"""Which columns of a table hold the nodes and the weight, to judge by their names."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.io.table import is_number
from sparsa.io.text import quoted

Choice = tuple[int, ...]  # the numbers of the source's column, the target's, and perhaps the weight's

_ID = r"(node|vertex)?(id|idx|index)?"
_ROLES = {
    "source": rf"(source|src|from|origin){_ID}",
    "target": rf"(target|tgt|dst|dest|destination|to){_ID}",
    "weight": r"(edge)?(weight|value|val|w|wt|data)s?|edgeattrs?",
    "measure": r"(edge|combined|total)?(rating|score|count|cost|length|distance|dist|capacity|similarity|strength"
    r"|amount|frequency|freq|probability|prob|multiplicity|sign)s?",
    "time": r"(unix)?(time|timestamps?|ts)|date|datetime|year|month|day|createdat",
    "row name": r"|unnamed\d+|rownames?",
    "description": r"(edge)?(id|idx|index|key|type|name)|notes?",
}
# Names that stand for the two nodes only as a pair: "start" or "i" alone could be anything.
_PAIRS = [
    (f"row{_ID}", f"(col|column){_ID}"),
    (f"start{_ID}", f"end{_ID}"),
    (f"(user|u){_ID}", f"(item|movie|product|i){_ID}"),
    ("u", "v"),
    ("i", "j"),
    (f"head{_ID}", f"tail{_ID}"),
    (r"(node|vertex|id)[1a](id)?", r"(node|vertex|id)[2b](id)?"),
]
# Names that only count the columns: R's "V1", pandas's "0", and the letters of textbooks.
_PLACEHOLDERS = re.compile(r"(v|x|c|col|column|var|field|)\d+(,\1\d+)+|a,b(,c)?|x,y(,z)?|i,j,[xv]|r,c,v|u,i,r")
_THIRD_INDEX = rf"(k|slice|layer){_ID}|(node|vertex|id)[3c](id)?"
_MODE = r"(mode|dim|axis|index|idx|i)\d+"
# Unix times from 1989 to 2038, in seconds down to nanoseconds; then dates such as 20240131, and years.
_TIMES = [(6e8 * unit, 2.0**31 * unit) for unit in (1, 1e3, 1e6, 1e9)]
_DATES = [(19000101, 20381231), (1900, 2038)]


class UnclearColumnsError(Exception):
    """The names leave a doubt, which the message describes."""


def _word(name: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", name.lower())


def role(name: str) -> str | None:
    """What a column's name says that it holds, if anything."""
    word = _word(name)
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, word)), None)


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    return [number for number, name in enumerate(names) if re.fullmatch(pattern, _word(name))]


def _named_pairs(names: Sequence[str]) -> list[Choice]:
    """Each two columns whose names could be those of the source and the target."""

    def found(pairs: list[tuple[str, str]]) -> list[Choice]:
        return [(a, b) for one, two in pairs for a in _matching(one, names) for b in _matching(two, names)]

    return found([(_ROLES["source"], _ROLES["target"])]) or found(_PAIRS)


def names_nodes(names: Sequence[str]) -> bool:
    """Whether these words name both nodes, and so are surely a header."""
    return bool(_named_pairs(names))


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether a header says no more than that there are columns, row names aside."""
    return bool(_PLACEHOLDERS.fullmatch(",".join(_word(name) for name in names if role(name) != "row name")))


def contradict_position(words: Sequence[str]) -> bool:
    """Whether some words, if they name three columns, say that those are not a source, a target and a weight."""
    found = [None if _word(word) == "data" else role(word) for word in words]  # "data" is common in prose
    has_label = any(_word(word) in ("label", "class") for word in words)
    return has_label or "time" in found or found[0] not in (None, "source") or found[-1] in ("target", "description")


def contradict_order(prose: str, width: int) -> bool:
    """Whether words that do not fit the columns one for one still list the nodes, and not as position would have it."""
    words = [word for word in re.findall(r"\w+", prose) if not re.fullmatch(f"edge|{_ID}", word.lower())]
    for source, target in _named_pairs(words):
        # Other words stand between the two in a sentence, as in "roads from Paris to Lyon".
        if abs(source - target) in (1, len(words) - 1):
            third = next(filter(None, map(role, words[target + 1 : target + 3])), None)
            return target != source + 1 or (width == 3 and third not in ("weight", "measure"))
    return False


def _either(names: Sequence[str], numbers: Sequence[int]) -> str:
    return " or ".join(quoted(names[number]) for number in numbers[:8])


def nodes(names: Sequence[str], numeric: Collection[int]) -> Choice:
    """The columns of the source and the target. `numeric` are the columns that may hold numbers."""
    pairs, roles = _named_pairs(names), [role(name) for name in names]
    if len(pairs) > 1:
        raise UnclearColumnsError(f"the nodes could be {_either(names, sorted(set(sum(pairs, ()))))}")
    if pairs:
        source, target = pairs[0]
        # An edge goes from head to tail in a knowledge graph, and the other way in graph theory.
        if source > target and _word(names[source]).startswith("head"):
            raise UnclearColumnsError(f"the source could be {_either(names, [target, source])}")
        return source, target
    # Two names that are not known are the nodes only if they come first, and no other column competes with them.
    first, *others = [n for n, role in enumerate(roles) if role not in ("row name", "weight", "measure", "time")] or [0]
    rivals = [number for number in others[1:] if number in numeric and roles[number] != "description"]
    if others[:1] == [first + 1] and not rivals:
        ends = roles[first], roles[first + 1]
        if ends in {(None, None), ("source", None), (None, "target")} or (_word(names[first]), ends[1]) == (
            "id",
            "target",
        ):
            return first, first + 1
    raise UnclearColumnsError("the names do not say which columns hold the nodes")


def could_be_times(values: Array) -> bool:
    """Whether a column holds nothing but times, and perhaps zeros for unknown ones."""
    if values.dtype.kind == "b" or not (greatest := float(values.max(initial=0))) >= _DATES[-1][0]:
        return False
    least = float(values[values != 0].min())
    spans = _TIMES + _DATES * (len(values) > 1 and bool(np.all(values == np.floor(values))))
    return any(start <= least and greatest <= end for start, end in spans)


def numbers_in(cells: Sequence[str]) -> Array:
    """The cells that are numbers, with a decimal point or comma."""
    plain = (cell.lower().replace(",", ".").replace("d", "e") for cell in cells)
    return np.array([float(cell) for cell in plain if is_number(cell)])


def could_be_weight(name: str, sample: Array) -> bool:
    """Whether a column's name and some of its numbers leave it open that they are weights."""
    if _word(name) == "time":  # a moment, or how long the edge takes
        return len(sample) > 0 and not could_be_times(sample)
    if role(name) == "description":  # an "index" of 0.75 is a measure
        return bool(np.any(sample > np.floor(sample)))
    return role(name) not in ("time", "row name")


def weight(names: Sequence[str], numeric: Mapping[int, Array], ends: Choice) -> Choice:
    """The column of the weight, or none. A column is never the weight merely because it is left over.

    `numeric` has a sample of each column that may hold numbers.
    """
    others = [number for number in range(len(names)) if number not in ends]
    for wanted in "weight", "measure":
        found = [number for number in others if role(names[number]) == wanted]
        if len(found) > 1:
            raise UnclearColumnsError(f"the weight could be {_either(names, found)}")
        if found:
            if third := [number for number in _matching(_THIRD_INDEX, names) if number in others and number in numeric]:
                raise UnclearColumnsError(
                    f"{_either(names, third)} may be a third index, which a matrix would sum over"
                )
            return (found[0],)
    if doubtful := [
        number for number in others if number in numeric and could_be_weight(names[number], numeric[number])
    ]:
        raise UnclearColumnsError(f"{_either(names, doubtful)} may or may not be the weight")
    return ()


def doubt_if_repeated(names: Sequence[str], numeric: Collection[int], chosen: Choice) -> str | None:
    """Why repeated edges cannot simply be summed: numbers under an unknown name are left out, and may be an index."""
    unknown = [number for number in numeric if number not in chosen and role(names[number]) is None]
    return f"{_either(names, unknown)} may tell repeated edges apart, which a matrix would sum" if unknown else None


def tensor_columns(names: Sequence[str]) -> tuple[Choice, int | None, bool]:
    """The columns of a tensor's indices, that of its value, and whether the names are surely not prose."""
    words, last = [_word(name) for name in names], len(names) - 1
    found = _matching(_ROLES["weight"], names) or _matching(_ROLES["measure"], names)
    is_pattern = not found and names_nodes(names) and role(names[last]) in ("time", "description")

    def in_order(columns: Sequence[int]) -> Choice | None:
        """The columns by mode, if their names are those of indices."""
        if sorted(words[number] for number in columns) == list("ijklmn"[: len(columns)]):
            return tuple(sorted(columns, key=words.__getitem__))
        if len(columns) == 2 and (pairs := _named_pairs([names[number] for number in columns])):
            return tuple(columns[number] for number in pairs[0])
        return tuple(columns) if all(re.fullmatch(_MODE, words[number]) for number in columns) else None

    if not found and ((indices := in_order(range(len(names)))) or is_pattern):
        return indices or tuple(range(len(names))), None, indices is not None
    value = found[-1] if found else last
    rest = [number for number in range(len(names)) if number != value]
    indices = in_order(rest)
    return indices or tuple(rest), value, indices is not None or names_nodes(names)
