"""Checkpoints: a ZIP archive of a JSON manifest and raw little-endian arrays, written and read block by block.

Rows are stored as they lie, each with its last update, beside the log of past steps' options. So neither saving nor
loading catches a row up, and a resumed run rounds as the original does. Rows with no bit set are left out.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import stat
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaError, SparsaTypeError, SparsaValueError
from sparsa.io.file_errors import file_error
from sparsa.io.kinds import file_name
from sparsa.io.streams import open_atomic
from sparsa.optim.parameter import Parameter
from sparsa.optim.rule_tracing import PerRow
from sparsa.optim.state import State
from sparsa.optim.table_layout import INIT_STEP, SCALE, SEED, SETTLED, SPARSE_STEPS, STD, STEPS

_KIND, _VERSION, _MANIFEST = "sparsa checkpoint", 1, "manifest.json"
_INT64, _FLOAT64 = np.dtype("<i8"), np.dtype("<f8")
_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RuntimeError,
)


def _add(archive: zipfile.ZipFile, name: str, content: Any) -> None:
    if isinstance(content, np.ndarray):
        content = np.ascontiguousarray(content).reshape(-1).view(np.uint8).data
    archive.writestr(zipfile.ZipInfo(name), content)  # with no date, so that equal runs give equal files


def write(
    path: Any, optimizer: str, groups: Sequence[tuple[Mapping[str, Any], Sequence[State]]], metadata: Mapping[str, Any]
) -> None:
    plain, arrays = _split_metadata(metadata)
    with open_atomic(file_name(path)) as file, zipfile.ZipFile(_honest(file), "w") as archive:
        states = [state for _, own in groups for state in own]
        manifest = {
            "kind": _KIND,
            "version": _VERSION,
            "optimizer": optimizer,
            "groups": [{"options": options, "parameters": len(own)} for options, own in groups],
            "parameters": [_write_state(archive, str(number), state) for number, state in enumerate(states)],
            "metadata": plain,
            "arrays": list(arrays),
        }
        for number, content in enumerate(arrays.values()):
            _add(archive, f"metadata/{number}.npy", content)
        _add(archive, _MANIFEST, json.dumps(manifest))


def _honest(file: IO[bytes]) -> Any:
    """A device may claim that it can seek. `zipfile` counts the bytes itself if it is not told so."""
    is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return file if is_regular else SimpleNamespace(write=file.write, flush=file.flush)


def _split_metadata(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise SparsaTypeError("metadata must be a dict whose keys are strings")
    plain, arrays = {}, {}
    for key, value in metadata.items():
        try:
            if isinstance(value, np.ndarray):
                np.save(stream := io.BytesIO(), value, allow_pickle=False)
                arrays[key] = stream.getvalue()
            else:
                plain[key] = json.loads(json.dumps(value, default=_as_number))
        except (TypeError, ValueError) as error:
            raise SparsaTypeError(f"metadata[{key!r}] is neither JSON nor an array of numbers: {error}") from None
    return plain, arrays


def _as_number(value: Any) -> Any:
    if not isinstance(value, np.bool_ | np.integer | np.floating):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.item()


def _write_state(archive: zipfile.ZipFile, folder: str, state: State) -> dict[str, Any]:
    parameter, blocks = state.parameter, list[dict[str, int]]()
    for rows in state.used_rows(with_weights=True):
        block = f"{folder}/{len(blocks)}"
        if isinstance(rows, slice):
            blocks.append({"first": rows.start, "count": rows.stop - rows.start})
        else:
            blocks.append({"count": len(rows)})
            _add(archive, f"{block}/rows", rows.astype(_INT64))
        _add(archive, f"{block}/weight", parameter._weights[rows])
        for number, piece in enumerate(state.pieces):
            _add(archive, f"{block}/{piece.name}", state.stored(number, rows))
        if state.idle_step:
            _add(archive, f"{block}/stamps", state.last_updates(rows))
    for scalar, log in zip(state.rule.scalars, state.log) if state.idle_step else ():
        _add(archive, f"{folder}/log/{scalar.operand.name}", log)
    return {
        "shape": parameter.shape,
        "dtype": parameter.dtype.name,
        "normal": _normal(state),
        "state": _pieces(state),
        "has_stamps": state.idle_step is not None,
        **{
            name: int(state.clock[word])
            for name, word in (("steps", STEPS), ("ticks", SPARSE_STEPS), ("settled", SETTLED))
        },
        "earlier_steps": state.earlier_steps,
        "blocks": blocks,
    }


def _normal(state: State) -> dict[str, Any] | None:
    """A row that is left out was `scale` times its initial value at the step `since`."""
    if (lazy_init := state.parameter._lazy_init) is None:
        return None
    std, scale = lazy_init.view(np.float64)[[STD, SCALE]].tolist()
    return {"seed": int(lazy_init[SEED]), "std": std, "scale": scale, "since": int(state.clock[INIT_STEP])}


def _pieces(state: State) -> dict[str, Any]:
    return {piece.name: {"per_row": piece.per_row, "initial": piece.initial} for piece in state.pieces}


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The metadata that a checkpoint was saved with. No parameter is read.

    Parameters
    ----------
    path
        A file that `Optimizer.save` wrote.

    Returns
    -------
    dict

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.SGD([w]).save("model.checkpoint", metadata={"epoch": 3})
    >>> sa.optim.read_metadata("model.checkpoint")
    {'epoch': 3}
    """
    with Checkpoint.open(path) as checkpoint:
        return checkpoint.metadata()


class _MismatchError(SparsaValueError):
    """The file is sound, but it is not for this optimizer or this release."""


class Checkpoint:
    """An open file."""

    def __init__(self, name: str, file: io.BufferedReader) -> None:
        self.name = name
        if file.read(4) != b"PK\x03\x04":
            raise SparsaValueError(f"{name}: this is not a Sparsa checkpoint")
        with self.blamed():
            self._archive = zipfile.ZipFile(file)
            size = os.fstat(file.fileno()).st_size
            is_ours = _MANIFEST in self._archive.namelist()
            if is_ours and any(
                i.compress_type or i.file_size > size or i.header_offset < 0 for i in self._archive.infolist()
            ):
                raise ValueError("a member is compressed, or lies outside the file")
            self._manifest = json.loads(self._archive.read(_MANIFEST)) if is_ours else {}
            if self._manifest.get("kind") != _KIND:
                raise _MismatchError(f"{name}: this is not a Sparsa checkpoint")
            if (version := self._manifest["version"]) != _VERSION:
                raise _MismatchError(
                    f"{name}: the checkpoint is of version {version}, and this Sparsa reads {_VERSION}; upgrade it"
                )

    @staticmethod
    @contextlib.contextmanager
    def open(path: Any) -> Iterator[Checkpoint]:
        name = file_name(path)
        try:
            with open(name, "rb") as file:
                yield Checkpoint(name, file)
        except OSError as error:
            raise error if isinstance(error, SparsaError) else file_error("read", name, error) from None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Whatever goes wrong in the block comes of what the file holds."""
        try:
            yield
        except _MismatchError:
            raise
        except _DAMAGE as error:
            raise SparsaValueError(f"{self.name}: the checkpoint is cut off or damaged ({error})") from None

    def metadata(self) -> dict[str, Any]:
        with self.blamed():
            contents = (self._archive.read(f"metadata/{number}.npy") for number in range(len(self._manifest["arrays"])))
            arrays = (np.lib.format.read_array(io.BytesIO(content), allow_pickle=False) for content in contents)
            return {**self._manifest["metadata"], **dict(zip(self._manifest["arrays"], arrays))}

    def _require_same(self, what: str, saved: object, own: object) -> None:
        if saved != own:
            raise _MismatchError(f"{self.name}: {what} is {saved} in the checkpoint, and {own} here")

    def options_for(self, optimizer: str, groups: Sequence[Sequence[Parameter]]) -> list[dict[str, Any]]:
        with self.blamed():
            manifest, parameters = self._manifest, [parameter for group in groups for parameter in group]
            self._require_same("the optimizer", manifest["optimizer"], optimizer)
            counts = [group["parameters"] for group in manifest["groups"]]
            self._require_same("the number of parameters in each group", counts, [*map(len, groups)])
            for number, (saved, parameter) in enumerate(zip(manifest["parameters"], parameters, strict=True)):
                self._require_same(f"the shape of parameter {number}", tuple(saved["shape"]), parameter.shape)
                self._require_same(f"the dtype of parameter {number}", saved["dtype"], parameter.dtype.name)
            return [dict(group["options"]) for group in manifest["groups"]]

    def initial_states(self) -> list[list[dict[str, Any]]]:
        """By group, what each parameter's state began as, which the options no longer say if they were changed."""
        with self.blamed():
            found, first = [], 0
            for group in self._manifest["groups"]:
                saved = self._manifest["parameters"][first : first + group["parameters"]]
                found.append([{name: _initial(piece) for name, piece in own["state"].items()} for own in saved])
                first += group["parameters"]
            return found

    def _array(self, name: str, dtype: np.dtype[Any], *shape: int) -> Array:
        return np.frombuffer(self._archive.read(name), np.uint8).view(dtype).reshape(shape)

    def _blocks(self, number: int, state: State) -> Iterator[tuple[Array | slice, Array, list[Array], Array | None]]:
        """The rows of each block, and their weights, pieces and last updates."""
        weights, saved = state.parameter._weights, self._manifest["parameters"][number]
        for place, block in enumerate(saved["blocks"]):
            name, count = f"{number}/{place}", _count(block["count"], len(weights))
            rows: Array | slice
            if "first" in block:
                rows = slice(_count(block["first"], len(weights) - count), block["first"] + count)
            else:
                rows = _within(self._array(f"{name}/rows", _INT64, count), len(weights) - 1)
            widths = {piece.name: 1 if piece.per_row else state.width for piece in state.pieces}
            pieces = [self._array(f"{name}/{piece}", state.rule.dtype, count, width) for piece, width in widths.items()]
            last_updates = (
                _within(self._array(f"{name}/stamps", state.last_update_dtype, count), saved["ticks"])
                if state.idle_step
                else None
            )
            yield rows, self._array(f"{name}/weight", weights.dtype, count, *weights.shape[1:]), pieces, last_updates

    def verify(self, states: Sequence[State]) -> None:
        """Reads all that `restore` will, and puts the clocks and logs into the states, which are new."""
        with self.blamed():
            for number, (state, saved) in enumerate(zip(states, self._manifest["parameters"])):
                own = _pieces(state), state.idle_step is not None
                self._require_same(f"the state of parameter {number}", (saved["state"], saved["has_stamps"]), own)
                steps, sparse_steps = (
                    _count(saved["steps"], 2**62),
                    _count(saved["ticks"], 2**31 - 2 if state.idle_step else 0),
                )
                names = [scalar.operand.name for scalar in state.rule.scalars] if state.idle_step else []
                logs = [self._array(f"{number}/log/{name}", _FLOAT64, sparse_steps) for name in names]
                state.clock[[STEPS, SPARSE_STEPS, SETTLED]] = (
                    steps,
                    sparse_steps,
                    _count(saved["settled"], sparse_steps),
                )
                state.earlier_steps = _count(saved.get("earlier_steps", 0), 2**62)
                if state.idle_step:
                    state.reserve(sparse_steps)
                    state.log = np.array(logs)
                if normal := saved["normal"]:
                    types = [type(normal[name]) for name in ("seed", "std", "scale")]
                    if types != [int, float, float] or not 0 < normal["std"] < math.inf:
                        raise ValueError("a seed, a standard deviation or a scale is not allowed")
                    state.clock[INIT_STEP] = _count(normal["since"], sparse_steps)
                for _ in self._blocks(number, state):
                    pass

    def restore(self, states: Sequence[State]) -> None:
        for number, (state, saved) in enumerate(zip(states, self._manifest["parameters"])):
            parameter, normal = state.parameter, saved["normal"] or {"seed": None}
            parameter._mark_changed()
            parameter._set_lazy_init(normal["seed"], normal.get("std", 0.0), normal.get("scale", 1.0))
            parameter._clear()
            with self.blamed():
                for rows, weights, pieces, last_updates in self._blocks(number, state):
                    parameter._weights[rows] = weights
                    for piece, values in enumerate(pieces):
                        state.store(piece, rows, values)
                    if last_updates is not None:
                        state.set_last_updates(rows, last_updates)


def _initial(piece: Mapping[str, Any]) -> Any:
    return PerRow(float(piece["initial"])) if piece["per_row"] else float(piece["initial"])


def _count(value: Any, most: int) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"a count of {value!r} is out of range")
    return value


def _within(numbers: Array, most: int) -> Array:
    if numbers.size and (numbers.min() < 0 or numbers.max() > most):
        raise ValueError("a row or its last update is out of range")
    return numbers
