"""Whether ids start at 0 or at 1, and whether they are in range."""

from sparsa.errors import CoordinateError
from sparsa.io.libsvm.blocks import Block
from sparsa.storage.checks import LARGEST_SIZE


class Numbering:
    """Gathers the evidence of any number of files: id 0 shows one base, and the id `n_features` the other."""

    def __init__(self, columns: int | None, base: int | None) -> None:
        self.columns, self.base = columns, base
        self.has_header = False
        self._limit = f"n_features={columns}" if columns is not None else "what 64 bits can count"
        self._witness = ""  # what settled the base, unless the caller did

    def observe(self, block: Block) -> None:
        """Refuses a block that does not fit the number of features, or the base."""
        if block.header is not None:
            self.has_header = True
            if self.columns is None:
                self.columns, self._limit = block.header.features, f"the header's {block.header.features} features"
        ids, columns = block.rows.ids, LARGEST_SIZE if self.columns is None else self.columns
        if block.greatest > columns or block.greatest == columns == 0:
            entry = int((ids > (columns or -1)).argmax())
            raise CoordinateError(f"{block.place_of_entry(entry)}: the id {ids[entry]} is past {self._limit}")
        for base, id, is_seen in (0, 0, block.least == 0), (1, columns, block.greatest == columns):
            if is_seen and base != self.base:
                self._settle(base, id, block.place_of_entry(int((ids == id).argmax())))

    def _settle(self, base: int, id: int, place: str) -> None:
        if self.base is None:
            self.base, self._witness = base, f"{place} holds the id {id}"
            return
        if base:
            cause = f"the id {id} is past {self._limit} when ids start at 0"
        else:
            cause = "the id 0 is out of range when ids start at 1"
        if self._witness:
            cause += f", but {self._witness}, so the index base is ambiguous; no base fits {self._limit}"
        else:
            cause += f", as zero_based={not self.base} says"
        raise CoordinateError(f"{place}: {cause}")

    def customary_base(self) -> int:
        """The base that was seen, or else the custom: LIBSVM counts from 1, and files with a count header from 0."""
        return int(not self.has_header) if self.base is None else self.base
