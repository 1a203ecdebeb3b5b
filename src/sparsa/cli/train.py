"""`sparsa train`."""

import contextlib
import math
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import typer

from sparsa.cli.flags import bad_option, refuse_overwriting
from sparsa.cli.inputs import parse_column, parse_column_list
from sparsa.cli.learning import run
from sparsa.cli.learning.examples import Examples
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_file import Description, Position, load_model, read_description, save_model
from sparsa.cli.learning.model_settings import (
    EPOCHS,
    LEARNING_RATES,
    ONE_PASS_ADAGRAD,
    PENALTIES,
    TABLE_HOLDOUT,
    Kind,
    Loss,
    Rule,
    Settings,
)
from sparsa.cli.learning.source import Source, is_table
from sparsa.cli.learning.table_features import Layout, Wishes
from sparsa.cli.progress import metered
from sparsa.cli.terminal import printable
from sparsa.errors import SparsaError, SparsaValueError
from sparsa.io.columns.delimited import Dialect
from sparsa.io.file_errors import file_error
from sparsa.io.file_shards import shard_names
from sparsa.io.kinds import file_name
from sparsa.io.streams import stored_size
from sparsa.system.file_system import names_folder

_TEST_SHARE_OF_MEMORY = 1 / 8  # test rows are read in order, which a file does as well


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def wishes_among(arguments: Mapping[str, Any]) -> Wishes | None:
    """None if no option names a column."""
    label, weight = (parse_column(_option(name), arguments[name]) for name in ("label", "weight"))
    lists = (parse_column_list(_option(name), arguments[name]) for name in ("numeric", "categorical", "ignore"))
    return None if (wishes := Wishes(label, weight, *lists)) == Wishes() else wishes


def _settings(given: dict[str, Any], saved: Description | None, holdout: float) -> Settings:
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise bad_option(_option(name), f"{value} is not a finite number")
        if name in ("lr", "memory") and value <= 0:
            raise bad_option(_option(name), f"{value} is not positive")
        if saved is not None and value != (before := getattr(saved.settings, name)):
            raise bad_option(_option(name), f"the saved run has {before}; leave the option out, or train a new model")
    if saved is not None:
        return saved.settings
    rate, penalty = (
        LEARNING_RATES[given.get("optimizer", Settings.optimizer)],
        PENALTIES[given.get("model", Settings.model)],
    )
    settings = Settings(**{"lr": rate, "l2": penalty, "holdout": holdout, **given})
    if "factors" in given and settings.model != Kind.FACTORIZATION_MACHINE:
        raise bad_option("--factors", "it needs --model fm")
    if settings.l1 and settings.optimizer != Rule.FTRL:
        raise bad_option("--l1", "it needs --optimizer ftrl")
    if "prior" in given and settings.optimizer != Rule.ADAGRAD:
        raise bad_option("--prior", "it needs --optimizer adagrad")
    if settings.holdout >= 1:
        raise bad_option("--holdout", f"{settings.holdout:g} is not a share below 1, such as 0.1")
    if settings.positive is not None and settings.loss != Loss.LOGISTIC:
        raise bad_option("--positive", "it needs --loss logistic")
    if settings.loss == Loss.SOFTMAX and settings.model != Kind.LOGISTIC:
        raise bad_option("--model", "a factorization machine gives one score, and --loss softmax needs several")
    return settings


def _saved_run(output: str, resume: bool) -> Description | None:
    """What to resume. A new run may replace a finished model, but not work in progress or some other file."""
    if not os.path.exists(output):
        if resume:
            warnings.warn(f"{output} does not exist yet, so training starts from the beginning", stacklevel=1)
        return None
    if resume:
        return read_description(output)
    if not stored_size(output):
        return None
    try:
        is_finished = read_description(output).position.is_finished
    except SparsaError as error:
        raise SparsaValueError(f"{error}; delete it, or choose another --output") from None
    if not is_finished:
        raise SparsaValueError(f"{output} holds an unfinished run; continue it with --resume, or delete it")
    return None


def _writable_folder(output: str) -> str:
    """A mistyped name should not wait for the first epoch."""
    folder = os.path.dirname(os.path.realpath(output))
    if output == os.devnull:
        return tempfile.gettempdir()
    if names_folder(output):
        raise bad_option("--output", f"{output} names a folder, and a model is one file")
    if os.path.exists(output) and stored_size(output) is None:
        raise bad_option("--output", f"{output} is a pipe or a device, and a model is written many times")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise file_error("write", output, error) from None
    return folder


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes the first request to stop, so that it can be met between two steps. A second one acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: handler for number in numbers if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


def _fit(model: Model, position: Position, feed: run.Feed, test: Examples, output: str, save_every: float) -> str:
    """Returns how well the last epoch predicted the test rows, if there was one and there are any."""
    training, quality = feed.training, ""
    with _deferred_signals() as signals:
        while not position.is_finished and not signals:
            start = saved_at = time.monotonic()
            label, steps = f"epoch {position.epoch + 1}/{position.epochs}", run.rest_of_epoch(model, feed, position)
            with metered(label, None if position.is_streaming else training.rows) as meter, contextlib.closing(steps):
                for rows in steps:
                    meter.reach(rows, position.loss / rows)
                    if signals:
                        break
                    if time.monotonic() - saved_at >= save_every:
                        save_model(output, model, position)
                        saved_at = time.monotonic()
            if not position.is_streaming and position.batch * model.settings.batch_size >= training.rows:
                loss = run.close_epoch(position, training.rows)
                line = f"{label}: loss {loss:{'.5g' if model.settings.loss == Loss.SQUARED else '.4f'}}"
                if test.rows:
                    line += f"; test {(quality := model.quality(test.chunks()))}"
                print(f"{line}; {time.monotonic() - start:.1f} s", flush=True)
            save_model(output, model, position)
    if not position.is_finished:
        where = f"step {position.batch:,} of epoch {position.epoch + 1}"
        print(f"Stopped after {where}, and wrote {printable(output)}; continue with --resume", file=sys.stderr)
        raise typer.Exit(128 + signals[0])
    return quality


def _describe_columns(layout: Layout) -> str:
    roles = layout.roles
    parts = {
        "label": [roles.label],
        "weight": [roles.weight],
        "numeric": roles.numeric,
        "categorical": roles.categorical,
    }
    return "; ".join(f"{role}: {', '.join(map(str, own))}" for role, own in parts.items() if own and own[0] is not None)


def _introduce(model: Model, training: Examples, position: Position) -> None:
    settings = model.settings
    kind = {Loss.LOGISTIC: "Logistic", Loss.SOFTMAX: "Softmax", Loss.SQUARED: "Linear"}[settings.loss] + " regression"
    if settings.model == Kind.FACTORIZATION_MACHINE:
        kind = f"A factorization machine with {settings.factors} factors"
    sizes = "rows as they are parsed" if position.is_streaming else f"{training.rows:,} rows"
    if not position.is_streaming and model.layout is None:
        sizes += f", {training.entries:,} entries and ids up to {max(0, training.columns - 1):,}"
    sizes += f", with a share of {settings.holdout:g} held out" * bool(settings.holdout)
    print(f"{kind}, on {sizes}; {model.objective}", flush=True)
    if model.layout is not None:
        print(printable(f"Columns: {_describe_columns(model.layout)}"), flush=True)
    if position.is_finished:
        print(f"The saved run has finished epoch {position.epoch}; a greater --epochs continues it", flush=True)
    elif position.epoch or position.batch:
        print(f"Resuming after step {position.batch:,} of epoch {position.epoch + 1}", flush=True)


def train_model(
    files: list[str],
    test_files: list[str],
    output: str,
    epochs: int | None,
    resume: bool,
    save_every: float,
    options: dict[str, Any],
    dialect: Dialect,
    bare_ids: bool,
    wishes: Wishes | None,
) -> None:
    """`options` holds the fields of `Settings`, with None for each that was not given."""
    names, test_names, output = shard_names(files), shard_names(test_files) if test_files else [], file_name(output)
    refuse_overwriting(output, [*names, *test_names])
    saved = _saved_run(output, resume)
    layout = saved.layout if saved and wishes is None else None
    wishes = Wishes() if wishes is None and is_table(names[0]) else wishes
    given = {name: value for name, value in options.items() if value is not None}
    settings = _settings(given, saved, TABLE_HOLDOUT if wishes and not test_names else 0.0)
    if settings.holdout and test_names:
        raise bad_option("--test", "a run that has a --holdout share evaluates on that")
    source = Source(dialect, bare_ids, settings.hash_bits, wishes, layout)
    epochs = epochs or (saved.position.epochs if saved else EPOCHS)
    is_one_pass = epochs == 1 and settings.optimizer == Rule.ADAGRAD
    defaults: dict[str, Any] = ONE_PASS_ADAGRAD if is_one_pass else {}
    job = _Job(source, names, test_names, settings, replace(settings, **defaults | given), epochs, output, save_every)
    try:
        job.train(saved, settings.overlap if saved is None else saved.position.is_streaming)
    except run.MisledError as error:
        print(f"The first rows are unlike the rest ({error}), so training restarts once all are read", flush=True)
        job.train(None, False)


@dataclass(frozen=True)
class _Job:
    source: Source
    names: list[str]
    test_names: list[str]
    settings: Settings
    streaming_settings: Settings
    epochs: int
    output: str
    save_every: float

    def _start(
        self, feed: run.Feed, test: Examples, saved: Description | None, may_stream: bool
    ) -> tuple[Model, Position]:
        training = feed.training
        with metered("reading") as meter:
            if not (is_streaming := may_stream and feed.read_lead(meter.advance)):
                feed.read(meter.advance)
            objective = feed.census.objective(training)
            try:
                run.read_test_set(test, self.source, self.test_names, objective, meter.advance)
            except SparsaValueError:
                if is_streaming and self.settings.loss != Loss.SQUARED:
                    classes = len(feed.census.seen)
                    feed.training.keeps = False
                    feed.read(meter.advance)
                    if len(feed.census.seen) != classes:
                        raise run.MisledError("a new class") from None
                raise
        if saved is None:
            model = run.new_model(
                feed, self.streaming_settings if is_streaming else self.settings, objective, is_streaming
            )
            return model, Position(training.checksum, self.epochs, is_streaming=is_streaming)
        if (training.rows, training.checksum) != (saved.rows, saved.position.checksum):
            found = f"its {saved.rows:,} rows are not these {training.rows:,}"
            raise SparsaValueError(
                f"{self.output} was trained on other data: {found}; --resume needs the same files in order"
            )
        return load_model(self.output, saved), replace(saved.position, epochs=self.epochs)

    def train(self, saved: Description | None, may_stream: bool) -> None:
        folder, memory = _writable_folder(self.output), self.settings.memory
        with (
            contextlib.closing(Examples(memory, folder)) as training,
            contextlib.closing(Examples(memory * _TEST_SHARE_OF_MEMORY, folder)) as test,
            contextlib.closing(run.Feed(self.source, self.names, self.settings, training, test)) as feed,
        ):
            model, position = self._start(feed, test, saved, may_stream)
            training.keeps = self.epochs > 1 or not position.is_streaming
            _introduce(model, training, position)
            has_work = not position.is_finished
            test_quality = _fit(model, position, feed, test, self.output, self.save_every)
            if has_work:
                print(f"Wrote {printable(self.output)}", flush=True)
            if training.keeps:
                print(f"train: {model.quality(training.chunks())}", flush=True)
            if test.rows:
                print(f"test: {test_quality or model.quality(test.chunks())}", flush=True)
