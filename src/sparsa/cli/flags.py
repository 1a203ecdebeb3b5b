"""The values of options that are more than a word."""

import enum
import os
import re
from collections.abc import Collection, Iterable

import typer


class CacheAction(enum.StrEnum):
    """What `sparsa cache` does."""

    LIST = "list"
    CLEAR = "clear"


class View(enum.StrEnum):
    """What `sparsa explain` prints."""

    LOOPS = "loops"
    LLVM = "llvm"
    ASSEMBLY = "assembly"


def bad_option(option: str, cause: str) -> Exception:
    """A mistake in usage."""
    return typer.BadParameter(cause, param_hint=f"'{option}'")


def parse_assignments(option: str, texts: Iterable[str], names: Collection[str], bare: str | None) -> dict[str, str]:
    """Reads an option's `name=value` words, also as `a=1,b=2`. A value with no name goes to the name `bare`."""
    assigned = {}
    # A comma or equals sign inside brackets belongs to a format, as in `compressed(nonunique, index=16)`.
    pieces = [piece for whole in texts for piece in re.split(r"[,;]\s*(?=\w+\s*=[^)]*(?:\(|$))", whole)]
    for text in pieces:
        match = re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL)
        name, value = (match[1], match[2]) if match else (bare, text)
        if name is None or not value.strip():
            raise bad_option(option, f"expected a name, '=' and a value, not {text!r}")
        if match and name not in names:
            raise bad_option(option, f"the expression has no {name!r}; it has {', '.join(names) or 'none'}")
        assigned[name] = value.strip()
    return assigned


def refuse_overwriting(output: str, inputs: Iterable[str]) -> None:
    """Refuses an output that is one of the inputs, by any name."""
    if os.path.isfile(output) and any(os.path.exists(name) and os.path.samefile(name, output) for name in inputs):
        raise bad_option("--output", f"{output} is also an input")
