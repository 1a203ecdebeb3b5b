"""The exchanges between ranks. Without a process group, one process is the whole world."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sparsa.errors import SparsaError, SparsaValueError

Result = TypeVar("Result")


class RankError(SparsaError, RuntimeError):
    """Another rank has failed, died, not answered in time, or taken another course."""


def init(timeout: float = 120, **options: Any) -> tuple[int, int]:
    """Joins the processes that `torchrun` started, over gloo. A process that was started by itself is a world of one.

    Parameters
    ----------
    timeout
        An exchange fails if another rank takes more than so many seconds to join it.
    **options
        Passed to `torch.distributed.init_process_group`.

    Returns
    -------
    rank, size : int
        This process's rank, and the number of ranks.

    Examples
    --------
    >>> import sparsa.torch.distributed as sd
    >>> sd.init()
    (0, 1)
    """
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise SparsaValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not dist.is_initialized() and (options or "WORLD_SIZE" in os.environ):
        with _blamed():
            dist.init_process_group(**{"backend": "gloo", **options}, timeout=datetime.timedelta(seconds=timeout))
    return World(None).rank, World(None).size


@contextlib.contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"another rank has died, or did not answer within the timeout: {error}") from error


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor, since gloo does not move every dtype."""
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


class World:
    """The ranks of a process group. Each of them must call the same methods in the same order."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)

    def exchange(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Sends the first `sent[0]` rows to rank 0, and so on. Gives those received, in the order of their ranks."""
        if self.size == 1:
            return rows.clone()
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        length = math.prod(rows.shape[1:]) * rows.element_size()
        incoming, outgoing = ([count * length for count in counts] for counts in (received, sent))
        with _blamed():
            dist.all_to_all_single(_bytes(result), _bytes(rows.contiguous()), incoming, outgoing, group=self.group)
        return result

    def exchange_alike(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], label: int, mistake: str
    ) -> torch.Tensor:
        """An `exchange` whose messages start with a label. If the ranks' labels differ, all raise the `mistake`."""
        if self.size == 1:
            return rows.clone()
        head, length = _bytes(torch.tensor([label])), math.prod(rows.shape[1:]) * rows.element_size()
        outgoing, incoming = ([n for c in counts for n in (len(head), c * length)] for counts in (sent, received))
        message = torch.cat([part for own in _bytes(rows.contiguous()).split(outgoing[1::2]) for part in (head, own)])  # type: ignore[no-untyped-call]
        totals = ([len(head) + size for size in sizes[1::2]] for sizes in (outgoing, incoming))
        parts = self.exchange(message, *totals).split(incoming)  # type: ignore[no-untyped-call]
        for rank, other in enumerate(parts[::2]):
            if not torch.equal(other, head):
                raise RankError(f"ranks {self.rank} and {rank} {mistake}")
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        torch.cat(parts[1::2], out=_bytes(result))
        return result

    def gather(self, rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """The rows of every rank, which has `counts[rank]` of them, in order."""
        return self.exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, counts)

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's list. They must be equally long."""
        return self.gather(torch.tensor([numbers], dtype=torch.int64), [1] * self.size).tolist()

    def gather_json(self, value: Any) -> list[Any]:
        own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = [length for (length,) in self.gather_numbers([len(own)])]
        return [json.loads(text.numpy().tobytes()) for text in self.gather(own, lengths).split(lengths)]  # type: ignore[no-untyped-call]

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with _blamed():
                dist.all_reduce(tensor, group=self.group)

    def copy_from_first(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            packed = tensor.contiguous()
            with _blamed():
                dist.broadcast(_bytes(packed), group=self.group, group_src=0)
            if packed is not tensor:
                tensor.copy_(packed)

    def together(self, work: Callable[[], Result]) -> Result:
        """Each rank does its work, which must not exchange anything. If one fails, they all do."""
        try:
            result = work()
        except Exception as error:
            self.gather_json(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather_json(None)):
            if failure is not None:
                raise RankError(f"rank {rank} failed with {failure}")
        return result

    def require_same(self, value: Any, what: str) -> None:
        first, *others = self.gather_json(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                if isinstance(first, list) and isinstance(other, list) and len(first) == len(other):
                    first, other = next(pair for pair in zip(first, other) if pair[0] != pair[1])
                raise SparsaValueError(
                    f"{what} must be the same on every rank: rank 0 has {first}, and {rank} has {other}"
                )
