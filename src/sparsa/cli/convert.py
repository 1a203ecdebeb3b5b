"""`sparsa convert`."""

from sparsa.cli.flags import bad_option
from sparsa.cli.inputs import Reading
from sparsa.cli.terminal import describe_shape, printable
from sparsa.compiler.formats.format import is_dense
from sparsa.io import write
from sparsa.io.contents import has_values
from sparsa.io.kinds import file_name, kind_to_write
from sparsa.io.streams import split_name
from sparsa.io.text import counted


def convert_file(
    source: str, destination: str, format: str | None, dtype: str | None, is_pattern: bool, reading: Reading
) -> None:
    """Reads one file and writes another."""
    if is_pattern and dtype is not None:
        raise bad_option("--dtype", "--pattern leaves no values to have a dtype")
    # A mistyped name should not wait for a long read.
    kind_to_write(file_name(destination), split_name(destination)[0])
    tensor = reading.read(source, None if is_pattern else format, dtype)
    if is_pattern:
        # A dense format stores its zeros, so its own pattern would be every element.
        tensor = (tensor.asformat("csf") if is_dense(tensor.format) else tensor).pattern
        tensor = tensor if format is None else tensor.asformat(format)
    write(destination, tensor)
    entries = counted(tensor.nnz, "entry", "entries")
    values = tensor.dtype if has_values(tensor) else "no values"
    print(f"Wrote {printable(destination)}: {describe_shape(tensor.shape)}, {entries}, {values}")
