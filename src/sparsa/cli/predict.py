"""`sparsa predict`."""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from sparsa.cli.flags import refuse_overwriting
from sparsa.cli.inputs import Reading
from sparsa.cli.learning.classes import Classes, label_text
from sparsa.cli.learning.examples import read_rows
from sparsa.cli.learning.metrics import Quality, Tally
from sparsa.cli.learning.model_file import load_model, read_description
from sparsa.cli.learning.model_settings import Output
from sparsa.cli.progress import metered
from sparsa.compiler.formats.levels import Array
from sparsa.io.file_shards import shard_names
from sparsa.io.kinds import file_name
from sparsa.io.libsvm.blocks import Block
from sparsa.io.streams import open_atomic, split_name


def describe_quality(quality: Quality) -> str:
    auc = "undefined for one class" if math.isnan(quality.auc) else f"{quality.auc:.4f}"
    return f"loss {quality.loss:.4f}, accuracy {quality.accuracy:.2%}, AUC {auc}"


def _lines(scores: Array, what: Output, classes: Classes) -> str:
    if what == Output.LABEL:
        # Where several labels were negative, none of them stands for the rest.
        negative = "other" if classes.negative is None else label_text(classes.negative)
        return "".join(np.where(scores > 0, f"{label_text(classes.positive)}\n", f"{negative}\n").tolist())
    with np.errstate(over="ignore"):
        numbers = scores if what == Output.SCORE else 1 / (1 + np.exp(-scores.astype(np.float64)))
    return "%.9g\n" * len(numbers) % tuple(numbers.tolist())


@contextlib.contextmanager
def _writing(output: str | None) -> Iterator[Callable[[str], object]]:
    if output is None:
        yield sys.stdout.write
        sys.stdout.flush()
    else:
        with open_atomic(output, split_name(output)[1]) as file:
            yield lambda text: file.write(text.encode())


def predict_files(model_file: str, files: list[str], output: str | None, what: Output, reading: Reading) -> None:
    """Writes one line for each row. If the rows have labels, it also reports how well they were predicted."""
    model_file, names, output = file_name(model_file), shard_names(files), None if output is None else file_name(output)
    if output is not None:
        refuse_overwriting(output, [model_file, *names])
    model = load_model(model_file, read_description(model_file))
    tally, stranger, has_labels = Tally(), None, False

    def inspect(block: Block) -> None:
        nonlocal stranger, has_labels
        stranger = stranger or model.classes.stranger(block)
        has_labels = has_labels or not np.isnan(block.rows.labels).all()

    may_draw = output is not None or not sys.stdout.isatty()
    with _writing(output) as write, metered("predicting", may_draw=may_draw) as meter:
        with contextlib.closing(read_rows(names, reading, model.settings.hash_bits, inspect)) as runs:
            for rows in filter(len, runs):
                scores = model.scores(rows)
                write(_lines(scores, what, model.classes))
                tally.add(scores, model.classes.targets(rows.labels))
                meter.advance(len(rows))
    if stranger and has_labels:
        warnings.warn(f"{stranger}, so there is no loss, accuracy or AUC", stacklevel=1)
    summary = f"{tally.rows:,} row{'s' * (tally.rows != 1)}"
    summary += f": {describe_quality(tally.quality())}" if has_labels and not stranger else ""
    print(summary, file=sys.stderr if output is None else sys.stdout)
