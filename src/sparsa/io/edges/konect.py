"""The edge lists of KONECT, whose first comments give the kind of graph and its sizes."""

import re
from typing import NamedTuple

from sparsa.io.contents import Entries, first_mirrored, with_mirror_images
from sparsa.io.table import Table
from sparsa.io.text import Line, Text, counted

_BANNER = re.compile(
    rb"\s*+%[ \t]*+(sym|asym|bip)[ \t]++(unweighted|positive|dynamic|(?:multi)?(?:posweighted|signed|weighted))\b.*+"
    rb"(?:\s*+(%[ \t]*+(\d{1,18})(?:[ \t]++(\d{1,18}))?(?:[ \t]++(\d{1,18}))?[ \t]*+$))?",
    re.MULTILINE | re.IGNORECASE,
)


class Banner(NamedTuple):
    structure: str
    weights: str
    counts_line: Line | None
    counts: list[int]  # as many as are given of: edges, rows, columns


def read_banner(text: Text) -> Banner | None:
    """None if this is not a KONECT file."""
    if (match := _BANNER.match(text.head())) is None:
        return None
    counts = [int(count) for count in match.groups()[3:] if count]
    return Banner(
        match[1].decode().lower(), match[2].decode().lower(), Line(*match.span(3), "") if counts else None, counts
    )


def graph(table: Table, banner: Banner, listed: Entries, bases: tuple[int, ...]) -> Entries:
    """The whole graph from the edges listed, whose shape is the least that holds them."""
    (sources, targets), weights = listed.coordinates, listed.values
    # A line may stand for several edges, with their number as its weight.
    if banner.counts and banner.counts[0] not in (len(sources), None if weights is None else weights.sum()):
        promise = counted(banner.counts[0], "edge")
        raise table.text.error(banner.counts_line, f"the header promises {promise}, and the file holds {len(sources)}")
    declared = [*banner.counts[1:], *banner.counts[1:], 0, 0]
    rows, columns = (max(size, count + 1 - base) for size, count, base in zip(listed.shape, declared, bases))
    entries = listed._replace(shape=(rows, columns) if banner.structure == "bip" else (max(rows, columns),) * 2)
    if banner.structure != "sym":
        return entries
    may_repeat = banner.weights.startswith(("positive", "multi", "dynamic"))
    if not may_repeat and (row := first_mirrored(sources, targets)) is not None:
        cause = "a sym file lists each edge once, but this one's mirror image is listed too"
        raise table.error(row, f"{cause}; if it lists both directions, write 'asym' in its first line")
    return with_mirror_images(entries)
