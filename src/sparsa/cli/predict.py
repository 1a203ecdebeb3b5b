"""`sparsa predict`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from sparsa.cli.flags import bad_option, refuse_overwriting
from sparsa.cli.learning.model_file import load_model, read_description
from sparsa.cli.learning.model_settings import Loss, Output
from sparsa.cli.learning.source import Source, is_table
from sparsa.cli.progress import metered
from sparsa.errors import SparsaValueError
from sparsa.io.columns.delimited import Dialect
from sparsa.io.file_shards import shard_names
from sparsa.io.kinds import file_name
from sparsa.io.libsvm.blocks import Block
from sparsa.io.streams import open_atomic, split_name


@contextlib.contextmanager
def _writing(output: str | None) -> Iterator[Callable[[str], object]]:
    if output is None:
        yield sys.stdout.write
        sys.stdout.flush()
    else:
        with open_atomic(output, split_name(output)[1]) as file:
            yield lambda text: file.write(text.encode())


def predict_files(
    model_file: str, files: list[str], output: str | None, what: Output | None, dialect: Dialect, bare_ids: bool
) -> None:
    """Writes one line for each row. If the rows have labels, it also reports how well they were predicted."""
    model_file, names, output = file_name(model_file), shard_names(files), None if output is None else file_name(output)
    if output is not None:
        refuse_overwriting(output, [model_file, *names])
    model = load_model(model_file, read_description(model_file))
    if what == Output.PROBABILITY and model.settings.loss == Loss.SQUARED:
        raise bad_option("--write", "this model predicts a quantity, not a probability")
    if model.layout is None and (table := next(filter(is_table, names), None)):
        raise SparsaValueError(f"{table} is a table, and {model_file} was trained on LIBSVM files")
    source = Source(dialect, bare_ids, model.settings.hash_bits, layout=model.layout)
    tally, stranger, has_labels = model.objective.tally(), None, False

    def inspect(block: Block) -> None:
        nonlocal stranger, has_labels
        stranger = stranger or model.objective.stranger(block)
        has_labels = has_labels or not np.isnan(block.rows.labels).all()

    may_draw = output is not None or not sys.stdout.isatty()
    with _writing(output) as write, metered("predicting", may_draw=may_draw) as meter:
        with contextlib.closing(source.read(names, inspect, labels=False)) as runs:
            for rows in filter(len, runs):
                scores = model.scores(rows)
                write(model.objective.lines(scores, what))
                tally.add(scores, model.objective.targets(rows.labels), rows.weights)
                meter.advance(len(rows))
    if stranger and has_labels:
        warnings.warn(f"{stranger}, so the predictions are not measured", stacklevel=1)
    summary = f"{tally.rows:,} row{'s' * (tally.rows != 1)}"
    summary += f": {tally.quality()}" if has_labels and not stranger else ""
    print(summary, file=sys.stderr if output is None else sys.stdout)
