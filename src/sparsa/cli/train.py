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
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import typer

from sparsa.cli.flags import bad_option, refuse_overwriting
from sparsa.cli.inputs import Reading
from sparsa.cli.learning import run
from sparsa.cli.learning.classes import label_text
from sparsa.cli.learning.examples import Examples
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_file import Description, Position, load_model, read_description, save_model
from sparsa.cli.learning.model_settings import EPOCHS, LEARNING_RATES, PENALTIES, Kind, Rule, Settings
from sparsa.cli.predict import describe_quality
from sparsa.cli.progress import metered
from sparsa.cli.terminal import printable
from sparsa.errors import SparsaError, SparsaValueError
from sparsa.io.file_errors import file_error
from sparsa.io.file_shards import shard_names
from sparsa.io.kinds import file_name
from sparsa.io.streams import stored_size


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _settings(given: dict[str, Any], saved: Description | None) -> Settings:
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
    settings = Settings(**{"lr": rate, "l2": penalty, **given})
    if "factors" in given and settings.model != Kind.FACTORIZATION_MACHINE:
        raise bad_option("--factors", "it needs --model fm")
    if settings.l1 and settings.optimizer != Rule.FTRL:
        raise bad_option("--l1", "it needs --optimizer ftrl")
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
    if output.endswith(os.sep):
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


def _fit(model: Model, position: Position, training: Examples, test: Examples, output: str, save_every: float) -> None:
    with _deferred_signals() as signals:
        while not position.is_finished and not signals:
            start = saved_at = time.monotonic()
            label = f"epoch {position.epoch + 1}/{position.epochs}"
            with metered(label, training.rows) as meter:
                for rows in run.rest_of_epoch(model, training, position):
                    meter.reach(rows, position.loss / rows)
                    if signals:
                        break
                    if time.monotonic() - saved_at >= save_every:
                        save_model(output, model, position)
                        saved_at = time.monotonic()
            if position.batch * model.settings.batch_size >= training.rows:
                line = f"{label}: loss {run.close_epoch(position, training.rows):.4f}"
                line += f"; test {describe_quality(model.quality(test.chunks()))}" if test.rows else ""
                print(f"{line}; {time.monotonic() - start:.1f} s", flush=True)
            save_model(output, model, position)
    if not position.is_finished:
        where = f"step {position.batch:,} of epoch {position.epoch + 1}"
        print(f"Stopped after {where}, and wrote {printable(output)}; continue with --resume", file=sys.stderr)
        raise typer.Exit(128 + signals[0])


def _introduce(model: Model, training: Examples, position: Position) -> None:
    settings = model.settings
    is_logistic = settings.model == Kind.LOGISTIC
    kind = "Logistic regression" if is_logistic else f"A factorization machine with {settings.factors} factors"
    sizes = f"{training.rows:,} rows, {training.entries:,} entries and ids up to {model.scaling.columns - 1:,}"
    print(f"{kind}, on {sizes}; the positive label is {label_text(model.classes.positive)}", flush=True)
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
    reading: Reading,
) -> None:
    """`options` holds the fields of `Settings`, with None for each that was not given."""
    names, test_names, output = shard_names(files), shard_names(test_files) if test_files else [], file_name(output)
    refuse_overwriting(output, [*names, *test_names])
    saved = _saved_run(output, resume)
    settings = _settings({name: value for name, value in options.items() if value is not None}, saved)
    folder = _writable_folder(output)
    with contextlib.ExitStack() as stack:
        training, test = (stack.enter_context(contextlib.closing(Examples(settings.memory, folder))) for _ in range(2))
        with metered("reading") as meter:
            classes = run.read_training_set(training, names, reading, settings, meter.advance)
            run.read_test_set(test, test_names, reading, settings, classes, meter.advance)
        if saved is None:
            model, position = run.new_model(training, settings, classes), Position(training.checksum, epochs or EPOCHS)
        elif (training.rows, training.checksum) != (saved.rows, saved.position.checksum):
            found = f"its {saved.rows:,} rows are not these {training.rows:,}"
            raise SparsaValueError(
                f"{output} was trained on other data: {found}; --resume needs the same files in order"
            )
        else:
            model, position = load_model(output, saved), replace(saved.position, epochs=epochs or saved.position.epochs)
        _introduce(model, training, position)
        has_work = not position.is_finished
        _fit(model, position, training, test, output, save_every)
        if has_work:
            print(f"Wrote {printable(output)}", flush=True)
        for label, examples in ("train", training), ("test", test):
            if examples.rows:
                print(f"{label}: {describe_quality(model.quality(examples.chunks()))}", flush=True)
