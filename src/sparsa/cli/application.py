"""The commands' arguments, and how the program ends. Each command's work is imported only when it runs."""

import dataclasses
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from sparsa import __version__
from sparsa.backends.cpu.runtime.settings import debug_level
from sparsa.cli.flags import CacheAction, View
from sparsa.cli.inputs import Reading, dialect_among, with_flags
from sparsa.cli.learning.model_settings import EPOCHS, LEARNING_RATES, TABLE_HOLDOUT, Kind, Loss, Output, Rule, Settings
from sparsa.cli.terminal import report
from sparsa.errors import CompilerError, SparsaError
from sparsa.io.kinds import KIND_NAMES

application = typer.Typer(
    name="sparsa", add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)

_FILE_HELP = "A .mtx, .tns, .smtx, .npz, .mat or LIBSVM file or an edge list, perhaps compressed."
_RATES = ", ".join(f"{rate:g} for {rule}" for rule, rate in LEARNING_RATES.items())
Examples = Annotated[
    list[str], typer.Argument(metavar="FILE", help="LIBSVM, libffm, CSV, TSV or Parquet files, perhaps compressed.")
]
IndexBase = Annotated[
    str | None,
    typer.Option(
        metavar="0|1", help="The first index in a .tns file or an edge list; or one a dimension, as in 1,1,0."
    ),
]
KindOfFile = Annotated[
    str | None, typer.Option("--kind", metavar="KIND", help=f"Overrules the extension: one of {KIND_NAMES}.")
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="SOURCE,TARGET[,WEIGHT]", help="The columns of an edge list, by name or number from 0."),
]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether the first line holds names or counts, not data.")
]
Key = Annotated[str | None, typer.Option(metavar="NAME", help="Which matrix of a .mat or .npz file to read.")]
BareIds = Annotated[bool, typer.Option("--bare-ids", help="In LIBSVM text, an id with no value means 1.")]
Delimiter = Annotated[
    str | None, typer.Option(metavar="CHARACTER", help="Between a table's cells; or tab.  [default: as found]")
]
DecimalMark = Annotated[str, typer.Option(metavar=".|,", help="The decimal mark of a table's numbers.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of a table that is not Unicode, such as cp1252.")]
SkipRows = Annotated[int, typer.Option(metavar="N", min=0, help="Lines that come before a table, such as a title.")]


@application.callback(invoke_without_command=True)
def _start(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Sparsa, a sparse tensor compiler."""
    if version:
        print(f"sparsa {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@application.command()
def info(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_FILE_HELP)],
    plot: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Save the plot as .png, .svg, .pdf or .jpg.")
    ] = None,
    kind: KindOfFile = None,
    columns: Columns = None,
    header: Header = None,
    index_base: IndexBase = None,
    key: Key = None,
    bare_ids: BareIds = False,
) -> None:
    """Print a file's statistics and a spy plot."""
    from sparsa.cli.info import show_info

    show_info(file, plot, Reading.among(locals()))


@application.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_FILE_HELP)],
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="Its extension picks the kind of file.")],
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="Such as csr, csc, coo, bsr(4,4) or dense.")
    ] = None,
    dtype: Annotated[str | None, typer.Option("--dtype", metavar="DTYPE", help="Such as float32 or int64.")] = None,
    pattern: Annotated[bool, typer.Option("--pattern", help="Leave the values out.")] = False,
    kind: KindOfFile = None,
    columns: Columns = None,
    header: Header = None,
    index_base: IndexBase = None,
    key: Key = None,
    bare_ids: BareIds = False,
) -> None:
    """Write a file again as another kind, format or dtype."""
    from sparsa.cli.convert import convert_file

    convert_file(source, destination, format, dtype, pattern, Reading.among(locals()))


@application.command()
def explain(
    expression: Annotated[str, typer.Argument(metavar="EXPRESSION", help='Such as "Y[i,k] = A[i,j] * X[j,k]".')],
    format: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="NAME=FORMAT", help="An operand's or the result's format. Repeatable."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option("--dtype", metavar="[NAME=]DTYPE", help="Of all operands (default float32), or one. Repeatable."),
    ] = None,
    size: Annotated[
        list[str] | None, typer.Option(metavar="INDEX=SIZE", help="How far an index runs. Repeatable.")
    ] = None,
    show: Annotated[
        View, typer.Option(case_sensitive=False, help="The plan with its loops, or the code.")
    ] = View.LOOPS,
    target: Annotated[
        str | None, typer.Option(metavar="CPU", help="An LLVM CPU name, such as cascadelake or neoverse-n1.")
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="JSON|FILE", help="A schedule in place of the default.")
    ] = None,
) -> None:
    """Show the code that an index expression compiles to."""
    from sparsa.cli.explain import show_explanation

    show_explanation(expression, format or [], dtype or [], size or [], show, target, schedule)


@application.command()
def bench(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="A matrix. Default: a generated graph.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="About how long to spend timing, in all.")] = 3.0,
    kind: KindOfFile = None,
    columns: Columns = None,
    header: Header = None,
    index_base: IndexBase = None,
    key: Key = None,
    bare_ids: BareIds = False,
) -> None:
    """Check and time sparse products beside SciPy."""
    from sparsa.cli.bench import run_bench

    run_bench(file, seconds, Reading.among(locals()))


def _setting(metavar: str, help: str, default: object = None, *names: str, **limits: Any) -> Any:
    """An option whose default is filled in later, since with --resume it is the saved run's."""
    return typer.Option(
        *names, metavar=metavar, help=help + ("" if default is None else f"  [default: {default}]"), **limits
    )


@application.command()
def train(
    files: Examples,
    output: Annotated[str, typer.Option("--output", "-o", metavar="MODEL", help="The model file.")] = "model.sparsa",
    test: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Examples to evaluate on after each epoch. Repeatable.")
    ] = None,
    holdout: Annotated[
        float | None,
        _setting("SHARE", "With no --test, the rows to evaluate on.", f"{TABLE_HOLDOUT} of a table, else 0", min=0),
    ] = None,
    label: Annotated[str | None, _setting("COLUMN", "A table's labels, by name or by number from 0.")] = None,
    weight: Annotated[str | None, _setting("COLUMN", "Each row's weight.")] = None,
    numeric: Annotated[str | None, _setting("COLUMNS", "Such as age,price or 1-13.", "those of numbers")] = None,
    categorical: Annotated[str | None, _setting("COLUMNS", "Those to hash.", "the rest")] = None,
    ignore: Annotated[str | None, _setting("COLUMNS", "Those to leave out.")] = None,
    loss: Annotated[
        Loss | None, _setting("|".join(Loss), "For two classes, for many, or for a quantity.", Settings.loss)
    ] = None,
    model: Annotated[
        Kind | None,
        _setting("logistic|fm", "A linear model or a factorization machine.", Settings.model, "--model"),
    ] = None,
    factors: Annotated[
        int | None, _setting("K", "The rank of a factorization machine.", Settings.factors, min=1, max=4096)
    ] = None,
    epochs: Annotated[int | None, _setting("N", "Passes over the data, in all.", EPOCHS, min=1)] = None,
    batch_size: Annotated[
        int | None, _setting("ROWS", "Rows in a step.", Settings.batch_size, min=1, max=2**31)
    ] = None,
    optimizer: Annotated[Rule | None, _setting("|".join(Rule), "The update rule.", Settings.optimizer)] = None,
    lr: Annotated[float | None, _setting("RATE", "The first epoch's learning rate.", _RATES)] = None,
    l2: Annotated[float | None, _setting("WEIGHT", "A penalty on squared weights.", "0, or 5e-5 for fm", min=0)] = None,
    l1: Annotated[
        float | None, _setting("WEIGHT", "A penalty on absolute weights, for ftrl.", Settings.l1, min=0)
    ] = None,
    prior: Annotated[
        float | None, _setting("SUM", "What adagrad's sums of squared gradients start as.", Settings.prior, min=0)
    ] = None,
    positive: Annotated[float | None, _setting("LABEL", "The label to tell from all others.", "the greater")] = None,
    scale: Annotated[
        bool | None, typer.Option("--scale/--no-scale", help="Bring the values to a common scale.  [default: scale]")
    ] = None,
    hash_bits: Annotated[int | None, _setting("BITS", "Hash the ids into 2^BITS features.", min=1, max=36)] = None,
    seed: Annotated[
        int | None, _setting("N", "For shuffling and first values.", Settings.seed, min=0, max=2**31 - 1)
    ] = None,
    memory: Annotated[
        float | None, _setting("MIB", "Examples to hold in memory; the rest wait on disk.", f"{Settings.memory:g}")
    ] = None,
    overlap: Annotated[
        bool | None,
        typer.Option("--overlap/--no-overlap", help="Train while large files are parsed.  [default: overlap]"),
    ] = None,
    save_every: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Also save this often within an epoch.")
    ] = 600,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in the model file.")] = False,
    header: Header = None,
    bare_ids: BareIds = False,
    delimiter: Delimiter = None,
    decimal: DecimalMark = ".",
    encoding: Encoding = None,
    skip_rows: SkipRows = 0,
) -> None:
    """Train a classifier or a regression on LIBSVM files or tables."""
    given = locals()
    from sparsa.cli.train import train_model, wishes_among

    options = {field.name: given[field.name] for field in dataclasses.fields(Settings)}
    source = dialect_among(given), bare_ids, wishes_among(given)
    train_model(files, test or [], output, epochs, resume, save_every, options, *source)


@application.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file from sparsa train.")],
    files: Examples,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output.")
    ] = None,
    write: Annotated[
        Output | None,
        typer.Option(case_sensitive=False, help="What to write for each row.  [default: probability, or the quantity]"),
    ] = None,
    header: Header = None,
    bare_ids: BareIds = False,
    delimiter: Delimiter = None,
    decimal: DecimalMark = ".",
    encoding: Encoding = None,
    skip_rows: SkipRows = 0,
) -> None:
    """Apply a trained model to files, and measure it on their labels."""
    from sparsa.cli.predict import predict_files

    predict_files(model, files, output, write, dialect_among(locals()), bare_ids)


@application.command()
def tune(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="A matrix. Default: a generated graph.")] = None,
    width: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Of the dense operand; 1 is a vector. Repeatable. Default: 1 and 64."),
    ] = None,
    dtype: Annotated[str, typer.Option("--dtype", metavar="DTYPE", help="Of both operands.")] = "float32",
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="About how long to search, in all.")] = 10.0,
    kind: KindOfFile = None,
    columns: Columns = None,
    header: Header = None,
    index_base: IndexBase = None,
    key: Key = None,
    bare_ids: BareIds = False,
) -> None:
    """Find the fastest format and schedule for a matrix's products, and remember them."""
    from sparsa.cli.tune import run_tune

    run_tune(file, width or [1, 64], dtype, seconds, Reading.among(locals()))


@application.command()
def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file from sa.export.")],
    folder: Annotated[str, typer.Option("--c", metavar="FOLDER", help="Where to write NAME.o and NAME.h.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Of the files and functions. Default: the file's.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="CPU", help="An LLVM CPU name, such as x86-64-v3. Default: this machine.")
    ] = None,
) -> None:
    """Compile an exported function into an object file and a header for C."""
    from sparsa.exporting.c_library import write_c_library

    print("wrote {} and {}".format(*write_c_library(file, folder, name, target)))


@application.command()
def cache(
    action: Annotated[CacheAction, typer.Argument(metavar="[list|clear]", case_sensitive=False)] = CacheAction.LIST,
    kernels: Annotated[bool, typer.Option("--kernels", help="Clear only the compiled kernels.")] = False,
    records: Annotated[bool, typer.Option("--records", help="Clear only the tuning records.")] = False,
) -> None:
    """List or clear the compiled kernels and the tuning records."""
    from sparsa.cli.cache import clear_cache, list_cache

    if action is CacheAction.CLEAR:
        clear_cache(kernels or not records, records or not kernels)
    else:
        list_cache()


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    report("warning", message)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = typer.main.get_command(application).main(arguments, "sparsa", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would try to flush again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Where the class of usage errors lives depends on Typer's version.
        if hasattr(error, "format_message"):
            context = getattr(error, "ctx", None)
            report("error", f"{error.format_message()} (see '{context.command_path if context else 'sparsa'} --help')")
            return 2
        if debug_level():
            raise
        if isinstance(error, SparsaError | OSError | MemoryError) and not isinstance(error, CompilerError):
            report("error", with_flags(str(error)) or "out of memory")
        else:
            report("internal error", f"{type(error).__name__}: {error} (set SPARSA_DEBUG=1 for a traceback)")
        return 1


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the `sparsa` command and exits: with 0, with 1 after an error, or with 2 after a mistake in usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # the process is the command's own
        gc.freeze()  # so that no collection, not even the one at exit, walks through all that was imported
    sys.exit(_run(arguments))
