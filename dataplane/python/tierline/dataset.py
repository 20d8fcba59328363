"""A PyTorch Dataset over files. Only this module needs PyTorch."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from ._files import Path, listed, node_name, read_batch
from ._shards import plan_shards

__all__ = ["FileDataset"]


class FileDataset(IterableDataset[Any]):
    """Yields `decode(path, data)` for each of this rank's files, which are local where possible.

    Every rank of `group` must make it at the same point: the first plans from its own `paths`,
    and sends the others their shares, so all must mount the volume at the same path. In each
    epoch all ranks yield the same number of files, and so do their DataLoader workers. Files are
    read `read_size` at a time.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        decode: Callable[[str, memoryview], Any] | None = None,
        *,
        read_size: int = 64,
        shuffle: bool = False,
        seed: int = 0,
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        if read_size < 1:
            raise ValueError(f"read_size is {read_size}; it must be 1 or more")
        self._decode, self._read_size = decode, read_size
        self._shuffle, self._seed = shuffle, seed
        # Shared, so that persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self.paths = [os.fspath(path) for path in listed(paths)]
        self._length = len(self.paths)
        if distributed.is_available() and distributed.is_initialized():
            self.paths, self._length = _share_of(self.paths, group)

    def set_epoch(self, epoch: int) -> None:
        """Changes the order, and which file is left out if this rank has one more than others."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        epoch, paths = int(self._epoch), self.paths.copy()
        if len(paths) > self._length:
            del paths[epoch % len(paths)]
        if self._shuffle:
            random.Random(f"{self._seed} {epoch}").shuffle(paths)
        if worker := get_worker_info():
            paths = paths[worker.id :: worker.num_workers]
        for start in range(0, len(paths), self._read_size):
            batch = paths[start : start + self._read_size]
            for path, data in zip(batch, read_batch(batch), strict=True):
                yield self._decode(path, data) if self._decode else bytes(data)


def _share_of(paths: list[str], group: "distributed.ProcessGroup | None") -> tuple[list[str], int]:
    """A rank that fails sends its exception instead, so that all raise it and none hangs."""
    nodes: list[Any] = [None] * distributed.get_world_size(group)
    node = _or_exception(lambda: node_name(paths[0]) if paths else None)
    distributed.all_gather_object(nodes, node, group)
    for node in nodes:
        if isinstance(node, Exception):
            raise node

    rank = distributed.get_rank(group)
    message = [
        _or_exception(lambda: plan_shards(paths, nodes, drop_last=False)) if rank == 0 else 0
    ]
    first = 0 if group is None else distributed.get_global_rank(group, 0)
    distributed.broadcast_object_list(message, first, group)
    plan: Any = message[0]
    if isinstance(plan, Exception):
        raise plan
    return plan[rank], min(map(len, plan))


def _or_exception(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception as error:
        return error
