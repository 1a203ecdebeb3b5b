"""A training run: from files to a model, and through its epochs."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.backends.cpu.runtime.support import without_workers
from sparsa.cli.learning.examples import Examples, in_chunks
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_file import Position
from sparsa.cli.learning.model_settings import Rule, Settings
from sparsa.cli.learning.objectives import Census, Objective, Quantity
from sparsa.cli.learning.scaling import Drift, Scaling
from sparsa.cli.learning.source import Source
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaMemoryError, SparsaValueError
from sparsa.io.libsvm.blocks import Block
from sparsa.io.read_ahead import Producer, prefetched
from sparsa.io.row_buffers import Rows
from sparsa.io.streams import stored_size

_MOST_COLUMNS = 2**36
# These decide a run's rows and their order, so an unfinished model file depends on them.
_LEAD_CHUNKS = 64  # enough to judge scales by, and read in a moment
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_GREATEST_TARGET = 1000  # standard deviations
_FEW_THREADS = 4  # parsing keeps all but one of so many busy, and a step's workers would only wait for a core
Advance = Callable[[int], object]  # is told of each number of rows that has been read


class MisledError(Exception):
    """The first rows are not like the rest, so the files must be read whole before training. It holds the cause."""


def _is_mixed(labels: Array) -> bool:
    """In a random order, neighbours' labels differ by a mean square of twice the variance."""
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.square(np.diff(labels)).mean() > 0.2 * labels.var())


class Feed:
    """Reads the training files once. Each chunk is added to `training`, less the share that goes to `test`."""

    def __init__(
        self, source: Source, names: Sequence[str], settings: Settings, training: Examples, test: Examples
    ) -> None:
        self.source, self.training, self.census = source, training, Census(settings.loss, settings.positive)
        self._names, self._settings, self._test = names, settings, test
        self._chunks = self._read()

    def close(self) -> None:
        self._chunks.close()
        self.source.spared_threads = 0

    def _inspect(self, block: Block) -> None:
        self.census.observe(block)
        if self._settings.hash_bits is None and block.greatest >= _MOST_COLUMNS:
            place = block.place_of_entry(int(block.rows.ids.argmax()))
            raise SparsaValueError(f"{place}: a table cannot reach the id {block.greatest}; use --hash-bits")

    def _read(self) -> Generator[Rows, None, None]:
        share, first = self._settings.holdout, self._settings.seed
        with contextlib.closing(self.source.read(self._names, self._inspect, weights=True)) as runs:
            for chunk in in_chunks(runs):
                if share:
                    # Multiples of the golden ratio spread evenly over any stretch of rows, and over any period.
                    is_held = np.arange(first, first := first + len(chunk)) * _GOLDEN_RATIO % 1 >= 1 - share
                    self._test.add(chunk.take(np.flatnonzero(is_held)))
                    chunk = chunk.take(np.flatnonzero(~is_held))
                yield self.training.add(chunk)

    def read(self, advance: Advance, chunks: int | None = None) -> bool:
        """Reads so many chunks, or all. Returns whether there were that many."""
        count = 0
        for chunk in itertools.islice(self._chunks, chunks):
            advance(len(chunk))
            count += 1
        return count == chunks

    def read_lead(self, advance: Advance) -> bool:
        """Reads the first rows. Returns whether training can start on them while the rest are parsed."""
        settings = self._settings
        if any(stored_size(name) is None for name in self._names):  # a pipe could not be read again
            return False
        self.source.spared_threads = 1
        return (
            self.read(advance, _LEAD_CHUNKS)
            and settings.batch_size <= self.training.rows
            and not (settings.optimizer == Rule.FTRL and (settings.l1 or settings.l2))  # which need the number of rows
            and self.census.is_enough
            and _is_mixed(np.concatenate([chunk.labels for chunk in self.training.chunks()]))
        )

    def _vetted(self, model: Model) -> Generator[Rows, None, None]:
        """The scaled chunks, as long as they suit the model that was made for the lead."""
        classes, labels, drift = len(self.census.seen), [], Drift(model.scaling, model.layout)
        for chunk in itertools.chain(self.training.chunks(), self._chunks):
            if len(self.census.seen) != classes:
                raise MisledError("a new class")
            if self.training.columns > model.scaling.columns:
                raise MisledError("much greater ids")
            scaled = model.scaling.apply(chunk)
            if model.settings.scale and drift.is_too_far(scaled):
                raise MisledError("much greater values")
            if isinstance(model.objective, Quantity):
                if abs(model.objective.targets(chunk.labels)).max(initial=0) > _GREATEST_TARGET:
                    raise MisledError("much greater labels")
            labels.append(chunk.labels)
            if len(labels) == _LEAD_CHUNKS:
                if not _is_mixed(np.concatenate(labels)):
                    raise MisledError("sorted labels")
                labels = []
            yield scaled

    def batches(self, model: Model, skip: int) -> Generator[Rows, None, None]:
        """The first epoch's, in the files' order. A thread parses them meanwhile."""

        def produce(producer: Producer) -> Iterator[tuple[Rows, int]]:
            return ((chunk, chunk.nbytes) for chunk in producer.watched(self._vetted(model)))

        with contextlib.closing(prefetched(produce)) as chunks:
            yield from itertools.islice(in_chunks(chunks, model.settings.batch_size), skip, None)


def read_test_set(
    examples: Examples, source: Source, names: Sequence[str], objective: Objective, advance: Advance
) -> None:
    def inspect(block: Block) -> None:
        if stranger := objective.stranger(block):
            raise SparsaValueError(stranger)
        advance(len(block.rows))

    for chunk in in_chunks(source.read(names, inspect)):
        examples.add(chunk)
    if names and not examples.rows:
        raise SparsaValueError("the test files hold no examples")


def new_model(feed: Feed, settings: Settings, objective: Objective, is_streaming: bool) -> Model:
    examples, layout = feed.training, feed.source.layout
    columns = max(1, examples.columns) if layout is None else layout.columns
    if is_streaming and layout is None:  # it leaves room for ids that are still to come, which costs no memory
        columns = 2**settings.hash_bits if settings.hash_bits else 2 << columns.bit_length()
    try:
        if layout is not None:
            scaling = Scaling.of_table(examples, layout, settings.scale)
        else:
            scaling = Scaling.fitted(examples, columns) if settings.scale else Scaling.none(columns)
        if layout is not None and layout.roles.weight is not None:
            if not (mean := float(examples.moments(lambda rows: rows.weights)[0])):
                raise (MisledError if is_streaming else SparsaValueError)("every training row has the weight 0")
            scaling = replace(scaling, mean_weight=mean)
        return Model(settings, objective, scaling, layout, examples.rows)
    except MemoryError as error:
        raise SparsaMemoryError(f"{error}; --hash-bits folds the ids into a smaller table") from None


def rest_of_epoch(model: Model, feed: Feed, position: Position) -> Generator[int, None, None]:
    """Trains, and yields the rows that are done after each step. At each yield the run may be saved and resumed."""
    examples, size, seeds = feed.training, model.settings.batch_size, (model.settings.seed, position.epoch)
    model.start_epoch(position.epoch)
    with contextlib.ExitStack() as stack:
        batches: Iterator[Rows]
        if position.is_streaming:
            if thread_count() <= _FEW_THREADS:
                stack.enter_context(without_workers())
            batches = stack.enter_context(contextlib.closing(feed.batches(model, position.batch)))
        else:
            batches = examples.shuffled(model.scaling.apply, size, seeds, position.batch)
        for batch in batches:
            _require_same_rows(position, examples)
            position.loss += model.learn(batch)
            position.batch += 1
            if position.is_streaming:
                position.parsed = _mark_at(examples, min(position.batch * size, examples.rows))
            if not math.isfinite(position.loss):
                where = f"step {position.batch} of epoch {position.epoch + 1}"
                raise SparsaValueError(f"training diverged: the loss is {position.loss} at {where}; lower --lr")
            yield min(position.batch * size, examples.rows)
    _require_same_rows(position, examples)
    position.is_streaming, position.parsed = False, ()
    position.checksum, model.rows = examples.checksum, examples.rows


def _mark_at(examples: Examples, rows: int) -> tuple[int, ...]:
    """The first that covers so many rows, if that many have been parsed."""
    place = bisect.bisect_left(examples.marks, (rows,))
    return examples.marks[place] if place < len(examples.marks) else ()


def _require_same_rows(position: Position, examples: Examples) -> None:
    """A first epoch that is resumed has only now parsed again the rows that it had learned from."""
    if position.parsed and tuple(position.parsed) != _mark_at(examples, position.parsed[0]):
        raise SparsaValueError("the model was trained on other data; --resume needs the same files in order")


def close_epoch(position: Position, rows: int) -> float:
    """Moves on to the next epoch, and gives the mean loss of this one."""
    loss, position.loss = position.loss / rows, 0.0
    position.epoch, position.batch = position.epoch + 1, 0
    return loss
