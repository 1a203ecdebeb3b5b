"""Output that suits any terminal or pipe, and that never takes a user's text for markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def open_console(*, errors: bool = False) -> Console:
    """A console on standard output or standard error."""
    console = Console(stderr=errors, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 200)  # a pipe has no edge to wrap at
    return console


def printable(text: str) -> str:
    """Text on one line, with control characters spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def report(label: str, message: object) -> None:
    """Prints one line on standard error."""
    parts = str(message).split("\n")
    if len(parts) > 2 and parts[-1].strip() == "^":  # a caret under a line means nothing once they are joined
        column = parts[-1].index("^")
        before, after = parts[-2][:column].strip(), parts[-2][column:].strip()
        where = f"at {after!r}" + (f", after {before!r}" if before else "") if after else f"after {before!r}"
        parts[-2:] = [f"({where})"]
    line = " ".join(part.strip() for part in parts)
    print(f"sparsa: {label}: {printable(line)}", file=sys.stderr)


def print_facts(console: Console, facts: Iterable[tuple[str, str]]) -> None:
    """Prints labels and their values in two columns."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        table.add_row(label, printable(value))
    print_table(console, table)


def print_table(console: Console, table: Table) -> None:
    """Prints a table with no spaces after its lines."""
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def describe_shape(shape: Sequence[int]) -> str:
    """A shape as in "2,708 x 1,433"."""
    return " x ".join(f"{size:,}" for size in shape)
