"""Checkpoints of a model with sharded tables, which load at any world size.

A checkpoint is a folder on a file system that every rank sees. Each save writes a new subfolder, with a file from
each rank, and then replaces the manifest that names it. Until that one rename, the last checkpoint stands whole.
Rank 0's file has everything; the others have only their rows of the sharded tables and of those tables' state.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import shutil
import uuid
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sparsa.errors import SparsaError, SparsaTypeError, SparsaValueError
from sparsa.io.file_errors import file_error
from sparsa.io.streams import open_atomic
from sparsa.optim.finishing import to_the_end
from sparsa.optim.lagging_table import half_loaded
from sparsa.torch.distributed.collectives import World
from sparsa.torch.distributed.replicas import DataParallel
from sparsa.torch.distributed.shards import Shard

_KIND, _VERSION, _MANIFEST = "sparsa sharded checkpoint", 1, "checkpoint.json"
_SAVE = re.compile(r"shards-[0-9a-f]{32}")


# The models and optimizers of a load that this rank has not seen all the others finish.
_HALF_LOADED: weakref.WeakSet[Any] = weakref.WeakSet()
_WATCHED: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that look in that before each step


def _require_loaded(part: Any, *_: Any) -> None:
    if part in _HALF_LOADED:
        raise half_loaded()


class _Parts:
    """A model, its optimizer, and which of their entries are sharded."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, group: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise SparsaTypeError("a checkpoint is of a torch.nn.Module, and a torch.optim.Optimizer or None")
        self.model = model.module if isinstance(model, DataParallel) else model
        self.optimizer, self.world = optimizer, World(group)
        self.objects = {self.model} if optimizer is None else {self.model, optimizer}
        modules = self.model.named_modules(remove_duplicate=False)
        self.tables = {f"{name}.weight".lstrip("."): part for name, part in modules if isinstance(part, Shard)}
        for name, table in self.tables.items():
            if (table.world.rank, table.world.size) != (self.world.rank, self.world.size):
                raise SparsaValueError(f"{name} is sharded over other ranks than the checkpoint; give its group")
        by_weight = {id(table.weight): table for table in self.tables.values()}
        trained = [p for own in (optimizer.param_groups if optimizer else ()) for p in own["params"]]
        self.trained = {number: by_weight[id(p)] for number, p in enumerate(trained) if id(p) in by_weight}

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: [t.num_embeddings, t.embedding_dim, *t.table_starts] for name, t in self.tables.items()}

    def own_share(self) -> dict[str, Any]:
        weights, state = self.model.state_dict(), self.optimizer.state_dict() if self.optimizer else None
        for number, table in self.trained.items():
            for name, piece in (state or {})["state"].get(number, {}).items():
                if _has_rows(piece) and len(piece) != len(table.weight):
                    raise SparsaValueError(f"the optimizer's {name} does not have a row for each of a table's")
        if self.world.rank:
            weights = {name: weights[name] for name in self.tables}
            state = state and {"state": {n: pieces for n, pieces in state["state"].items() if n in self.trained}}
        return {"model": weights, "optimizer": state}


def _has_rows(piece: Any) -> bool:
    return isinstance(piece, torch.Tensor) and piece.ndim > 0


def _folder(path: Any) -> Path:
    try:
        return Path(os.fsdecode(path))
    except TypeError:
        raise SparsaTypeError(f"a checkpoint's path is a string or a Path, not {type(path).__name__}") from None


@contextlib.contextmanager
def _named(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error if isinstance(error, SparsaError) else file_error(action, str(path), error) from None


def _checksum(path: Path) -> int:
    total = 0
    with _named("read", path), path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def _sync(folder: Path) -> None:
    """Makes the names in a folder outlast a crash, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _require_loadable(metadata: Any) -> None:
    try:
        torch.save(metadata, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:
        raise SparsaTypeError("metadata may hold only tensors, numbers, strings, and lists and dicts of them") from None


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    metadata: object = None,
    *,
    group: torch.distributed.ProcessGroup | None = None,
) -> None:
    """Writes a checkpoint of a model and its optimizer. Every rank calls it together.

    Parameters
    ----------
    path
        A folder that all the ranks see. It then holds the new checkpoint, or else still the last one.
    model
        A module, which may be a `DataParallel` and may have sharded tables.
    optimizer
        Sparsa's or PyTorch's.
    metadata
        Rank 0's is kept with the checkpoint: a step count, say, or a scheduler's `state_dict`.
    group
        By default all the ranks.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> model = torch.nn.Linear(2, 1)
    >>> sd.save("checkpoint", model, metadata={"step": 40})
    >>> sd.load("checkpoint", model)
    {'step': 40}
    """
    parts, folder = _Parts(model, optimizer, group), _folder(path)
    world = parts.world
    shards = folder / world.gather_json(f"shards-{uuid.uuid4().hex}")[0]
    own = shards / f"{world.rank}.pt"

    def write() -> int:
        for part in parts.objects:
            _require_loaded(part)
        _require_loadable(metadata)
        with _named("write", own):
            shards.mkdir(parents=True, exist_ok=True)
            with own.open("wb") as file:
                torch.save({**parts.own_share(), "metadata": None if world.rank else metadata}, file)
                file.flush()
                os.fsync(file.fileno())
        _sync(shards)
        return _checksum(own)

    def commit() -> None:
        if world.rank:
            return
        if missing := [rank for rank in range(world.size) if not (shards / f"{rank}.pt").exists()]:
            raise SparsaValueError(f"{folder}: rank 0 cannot see rank {missing[0]}'s file; use a shared file system")
        manifest = {"kind": _KIND, "version": _VERSION, "shards": shards.name, "crc32": sums, "tables": parts.shapes}
        with open_atomic(str(folder / _MANIFEST)) as file:
            file.write(json.dumps(manifest).encode())
        _sync(folder)
        for old in folder.iterdir():
            if _SAVE.fullmatch(old.name) and old != shards:
                shutil.rmtree(old, ignore_errors=True)

    try:
        sums = world.gather_json(world.together(write))
    except Exception:
        if not world.rank:  # another may fail in an exchange that rank 0 has completed, and goes on from
            shutil.rmtree(shards, ignore_errors=True)
        raise
    world.together(commit)


def _read_manifest(path: Path) -> dict[str, Any]:
    with _named("read", path):
        content = path.read_bytes()
    try:
        manifest: dict[str, Any] = json.loads(content)
        version = manifest["version"] if manifest["kind"] == _KIND else None
        is_sound = version != _VERSION or (
            _SAVE.fullmatch(manifest["shards"]) and list(manifest["crc32"]) and isinstance(manifest["tables"], dict)
        )
    except (ValueError, LookupError, TypeError):
        version = is_sound = None
    if version is None or not is_sound:
        raise SparsaValueError(f"{path}: this is damaged, or is not a sharded checkpoint's manifest")
    if version != _VERSION:
        raise SparsaValueError(f"{path}: the checkpoint is of version {version}, and this Sparsa reads {_VERSION}")
    return manifest


def _resharded(pieces: Sequence[torch.Tensor], world: World) -> torch.Tensor:
    """This rank's rows, from the shards of a world of another size. Only those rows are read."""
    rows = torch.arange(world.rank, max(world.rank, sum(map(len, pieces))), world.size)
    result = pieces[0].new_empty((len(rows), *pieces[0].shape[1:]))
    for rank, piece in enumerate(pieces):
        if len(places := (rows % len(pieces) == rank).nonzero()[:, 0]):
            for block in places.split(1 << 16):  # type: ignore[no-untyped-call]
                result[block] = piece[rows[block] // len(pieces)]
    return result


def _require_fit(folder: Path, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in (*own, *saved):
        there, here = (tuple(getattr(d[name], "shape", ())) if name in d else "missing" for d in (saved, own))
        if there != here:
            raise SparsaValueError(f"{folder}: {name} is {there} in the checkpoint, and {here} in the model")


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    group: torch.distributed.ProcessGroup | None = None,
) -> Any:
    """Restores what `save` wrote, at any world size, and gives its metadata. Every rank calls it together.

    A checkpoint that is damaged or is for another model changes nothing. After a load that is cut short later than
    that, the ranks may differ, so `save` and the optimizer's `step` are refused until a load completes.

    Parameters
    ----------
    path
        The checkpoint's folder.
    model, optimizer
        What to restore, in place.
    group
        By default all the ranks.

    Returns
    -------
    object
        The metadata that was saved.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> saved, fresh = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    >>> sd.save("checkpoint", saved)
    >>> _ = sd.load("checkpoint", fresh)
    >>> torch.equal(fresh.weight, saved.weight)
    True
    """
    parts, folder = _Parts(model, optimizer, group), _folder(path)
    world, manifest = parts.world, parts.world.together(lambda: _read_manifest(folder / _MANIFEST))
    world.require_same(manifest["shards"], "the checkpoint")
    if manifest["tables"] != parts.shapes:
        raise SparsaValueError(
            f"{folder}: the sharded tables are {manifest['tables']} in the checkpoint, and {parts.shapes} in the model"
        )
    files = [folder / manifest["shards"] / f"{rank}.pt" for rank in range(len(manifest["crc32"]))]

    def verify() -> None:
        for file, checksum in list(zip(files, manifest["crc32"]))[world.rank :: world.size]:
            if _checksum(file) != checksum:
                raise SparsaValueError(f"{file}: the checkpoint is cut off or damaged")

    def read() -> dict[str, Any]:
        with _named("read", folder):
            shares: list[dict[str, Any]] = [torch.load(file, weights_only=True, mmap=True) for file in files]
        for name in parts.tables:
            shares[0]["model"][name] = _resharded([share["model"][name] for share in shares], world)
        _require_fit(folder, shares[0]["model"], parts.model.state_dict())
        if optimizer is not None:
            if shares[0]["optimizer"] is None:
                raise SparsaValueError(f"{folder}: the checkpoint was saved without an optimizer")
            for number, pieces in shares[0]["optimizer"]["state"].items():
                for name, piece in pieces.items():
                    if number in parts.trained and _has_rows(piece):
                        pieces[name] = _resharded([s["optimizer"]["state"][number][name] for s in shares], world)
                    elif isinstance(piece, torch.Tensor):
                        pieces[name] = piece.clone()  # PyTorch's optimizers would go on using the mapped file
        return shares[0]

    def restore() -> None:
        if optimizer is not None:
            try:
                optimizer.load_state_dict(saved["optimizer"])
            except ValueError:  # the state does not fit, and has changed nothing
                _HALF_LOADED.difference_update(were_whole)
                raise
        parts.model.load_state_dict(saved["model"])

    world.together(verify)
    saved, were_whole = world.together(read), parts.objects - set(_HALF_LOADED)
    if optimizer is not None and optimizer not in _WATCHED:
        optimizer.register_step_pre_hook(_require_loaded)
        _WATCHED.add(optimizer)
    _HALF_LOADED.update(parts.objects)
    world.together(lambda: None)  # no rank changes anything until all of them would refuse to go on without the rest
    world.together(lambda: to_the_end(restore))
    _HALF_LOADED.difference_update(parts.objects)
    return saved["metadata"]
