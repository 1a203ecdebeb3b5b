"""What every stream of batches shares: its arguments, the order of its files, and its thread."""

import contextlib
import glob
import os
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import Format
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.io.kinds import FilePath, file_name
from sparsa.io.read_ahead import Producer
from sparsa.io.row_buffers import Rows, Run, cut_batches
from sparsa.io.streams import stored_size
from sparsa.storage.checks import LARGEST_SIZE, checked_integer

FilePaths = FilePath | Iterable[FilePath]
Batches = Generator[tuple[Any, ...], None, None]


def checked_count(value: Any, name: str, least: int) -> int:
    count = checked_integer(value, name)
    if not least <= count <= LARGEST_SIZE:
        raise SparsaValueError(f"{name} must be {f'at least {least}' if count < least else 'below 2^63'}, not {count}")
    return count


def shard_names(paths: FilePaths) -> list[str]:
    """The files that some paths stand for, which all exist. A path that names no file may be a pattern with `*`."""
    if isinstance(paths, str | bytes | os.PathLike):
        paths = [paths]
    elif not isinstance(paths, Iterable):
        raise SparsaTypeError(f"the first argument must be a path or a list of paths, not {type(paths).__name__}")
    # The order of a set changes from one process to the next, and a resumed run must see the same one.
    given = sorted(map(file_name, paths)) if isinstance(paths, set | frozenset) else map(file_name, paths)
    names = [found for name in given for found in ([] if os.path.lexists(name) else sorted(glob.glob(name))) or [name]]
    if not names:
        raise SparsaValueError("the list of files is empty")
    for name in names:
        stored_size(name)
    return names


def seeded(*seeds: int) -> np.random.RandomState:
    """A generator whose numbers, unlike those of `default_rng`, are the same in every release of NumPy."""
    return np.random.RandomState(np.random.PCG64(seeds))


@dataclass(frozen=True)
class Stream:
    """The checked arguments of a stream."""

    names: list[str]
    batch_size: int
    columns: int
    shuffle_buffer: int
    seed: int
    skip: int

    @staticmethod
    def checked(
        paths: FilePaths, batch_size: int, n_features: int, shuffle_buffer: int, seed: int, skip: int
    ) -> "Stream":
        counts = {"n_features": n_features, "shuffle_buffer": shuffle_buffer, "seed": seed, "skip": skip}
        others = [checked_count(value, name, 0) for name, value in counts.items()]
        return Stream(shard_names(paths), checked_count(batch_size, "batch_size", 1), *others)

    def batches(
        self, producer: Producer, read: Callable[[str], Generator[Rows, None, None]], format: Format
    ) -> Generator[tuple[tuple[Any, ...], int], None, None]:
        """What `prefetched` takes, from the rows that `read` finds in each file."""
        for batch in self.cut(producer, read):
            yield batch.as_batch(self.columns, format), batch.nbytes

    def cut(self, producer: Producer, read: Callable[[str], Generator[Run, None, None]]) -> Generator[Run, None, None]:
        random = seeded(self.seed)
        order = random.permutation(len(self.names)).tolist() if self.shuffle_buffer else range(len(self.names))

        def runs() -> Generator[Run, None, None]:
            for shard in order:
                yield from read(self.names[shard])

        with contextlib.closing(producer.watched(runs())) as watched:
            yield from cut_batches(watched, self.batch_size, self.shuffle_buffer, random, self.skip)
