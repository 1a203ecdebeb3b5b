"""Which columns of an edge list hold the nodes and the weight, to judge by their names."""

import re
from collections.abc import Collection, Sequence

from sparsa.io.text import quoted

Choice = tuple[int, ...]  # the numbers of the source's column, the target's, and perhaps the weight's

_ID = r"(node|vertex)?(id|idx|index)?"
_ROLES = {
    "source": rf"(source|src|from|origin){_ID}",
    "target": rf"(target|tgt|dst|dest|destination|to){_ID}",
    "weight": r"(edge)?(weight|value|val|w|wt|data)s?",
    "measure": r"(edge|combined|total)?(rating|score|count|cost|length|distance|dist|capacity|similarity|strength"
    r"|amount|frequency|freq|probability|prob|multiplicity|sign)s?",
    "time": r"(unix)?(time|timestamp|ts)|date|datetime|year|month|day|createdat",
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


def could_be_weight(name: str) -> bool:
    """Whether a name leaves it open that its numbers are weights."""
    return role(name) not in ("time", "row name", "description")


def weight(names: Sequence[str], numeric: Collection[int], ends: Choice) -> Choice:
    """The column of the weight, or none. A column is never the weight merely because it is left over."""
    others = [number for number in range(len(names)) if number not in ends]
    for wanted in "weight", "measure":
        found = [number for number in others if role(names[number]) == wanted]
        if len(found) > 1:
            raise UnclearColumnsError(f"the weight could be {_either(names, found)}")
        if found:
            return (found[0],)
    if doubtful := [number for number in others if number in numeric and could_be_weight(names[number])]:
        raise UnclearColumnsError(f"{_either(names, doubtful)} may or may not be the weight")
    return ()
