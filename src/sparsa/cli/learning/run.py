"""A training run: from files to a model, and through its epochs."""

import math
from collections.abc import Callable, Iterator, Sequence

from sparsa.cli.inputs import Reading
from sparsa.cli.learning.classes import Census, Classes
from sparsa.cli.learning.examples import Examples, read_rows
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_file import Position
from sparsa.cli.learning.model_settings import Settings
from sparsa.cli.learning.scaling import Scaling
from sparsa.errors import SparsaMemoryError, SparsaValueError
from sparsa.io.libsvm.blocks import Block

_MOST_COLUMNS = 2**36
Advance = Callable[[int], object]  # is told of each number of rows that has been read


def read_training_set(
    examples: Examples, names: Sequence[str], reading: Reading, settings: Settings, advance: Advance
) -> Classes:
    census = Census(settings.positive)

    def inspect(block: Block) -> None:
        census.observe(block)
        if settings.hash_bits is None and block.greatest >= _MOST_COLUMNS:
            place = block.place_of_entry(int(block.rows.ids.argmax()))
            raise SparsaValueError(f"{place}: a table cannot reach the id {block.greatest}; use --hash-bits")
        advance(len(block.rows))

    examples.fill(read_rows(names, reading, settings.hash_bits, inspect))
    return census.classes()


def read_test_set(
    examples: Examples, names: Sequence[str], reading: Reading, settings: Settings, classes: Classes, advance: Advance
) -> None:
    def inspect(block: Block) -> None:
        if stranger := classes.stranger(block):
            raise SparsaValueError(stranger)
        advance(len(block.rows))

    examples.fill(read_rows(names, reading, settings.hash_bits, inspect))
    if names and not examples.rows:
        raise SparsaValueError("the test files hold no examples")


def new_model(examples: Examples, settings: Settings, classes: Classes) -> Model:
    columns = max(1, examples.columns)
    try:
        scaling = Scaling.fitted(examples, columns) if settings.scale else Scaling.none(columns)
        return Model(settings, classes, scaling, examples.rows)
    except MemoryError as error:
        raise SparsaMemoryError(f"{error}; --hash-bits folds the ids into a smaller table") from None


def rest_of_epoch(model: Model, examples: Examples, position: Position) -> Iterator[int]:
    """Trains, and yields the rows that are done after each step. At each yield the run may be saved and resumed."""
    size, seeds = model.settings.batch_size, (model.settings.seed, position.epoch)
    model.start_epoch(position.epoch)
    for batch in examples.shuffled(model.scaling.apply, size, seeds, position.batch):
        position.loss += model.learn(batch)
        position.batch += 1
        if not math.isfinite(position.loss):
            where = f"step {position.batch} of epoch {position.epoch + 1}"
            raise SparsaValueError(f"training diverged: the loss is {position.loss} at {where}; lower --lr")
        yield min(position.batch * size, examples.rows)


def close_epoch(position: Position, rows: int) -> float:
    """Moves on to the next epoch, and gives the mean loss of this one."""
    loss, position.loss = position.loss / rows, 0.0
    position.epoch, position.batch = position.epoch + 1, 0
    return loss
