"""Files as bytes: ranges, mappings, batches, locations and changes."""

import math
import os
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

from . import _native
from ._background import Handle, Workers
from ._native import Memory
from ._tensor import memory_of

Path: TypeAlias = str | os.PathLike[str]
_Item = TypeVar("_Item")

_LARGEST_FILE = 2**63 - 1
# Python handles a signal only between native calls, so this is how long Ctrl-C can take.
_SIGNAL_SECONDS = 0.1
_readers = Workers("read", threads=8, backlog=1024)


class Transfer(int):
    """A number of bytes moved, with the route that they took and why no faster one."""

    route: str
    slower_because: str | None

    def __new__(
        cls, count: int, route: str = "ordinary", slower_because: str | None = None
    ) -> Self:
        transfer = super().__new__(cls, count)
        transfer.route, transfer.slower_because = route, slower_because
        return transfer


class Location(NamedTuple):
    """The bytes from `start` up to `stop`, and the nodes that hold all of them."""

    start: int
    stop: int
    nodes: list[str]


class File:
    """An open file, for many ranges at the cost of one open. Threads and forks may share it."""

    def __init__(self, path: Path, mode: Literal["r", "r+", "w"] = "r") -> None:
        self._file = _native.File(path, mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def size(self) -> int:
        return self._file.size()

    def read_into(self, buffer: object, offset: int = 0, length: int | None = None) -> Transfer:
        """As `tierline.read_into`."""
        return Transfer(*self._file.read(_count("offset", offset), _first(buffer, length)))

    def write(self, buffer: object, offset: int = 0) -> Transfer:
        return Transfer(*self._file.write(_count("offset", offset), memory_of(buffer)))

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        """Commits what was written, so that every node sees it."""
        self._file.close()


def read_into(path: Path, buffer: object, offset: int = 0, length: int | None = None) -> Transfer:
    """Fills `buffer`, or its first `length` bytes, from `offset`. Reads fewer only at the end.

    `buffer` is anything with the buffer protocol or DLPack, in host or GPU memory.
    """
    with File(path) as file:
        return file.read_into(buffer, offset, length)


def read_into_async(
    path: Path, buffer: object, offset: int = 0, length: int | None = None
) -> Handle[Transfer]:
    """As `read_into`, on another thread. Leave `buffer` alone until the handle is done."""
    target, whole_path = _first(buffer, length), absolute(path)
    _count("offset", offset)

    def read() -> Transfer:
        with File(whole_path) as file:
            return Transfer(*file._file.read(offset, target))

    return _readers.start(lambda: read)


def write(path: Path, buffer: object, offset: int | None = None) -> Transfer:
    """Makes `buffer` the file's contents, or with `offset` that part of them, and commits it."""
    source = memory_of(buffer)  # First, so that a bad buffer leaves the file as it was.
    if offset is not None:
        _count("offset", offset)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with File(path, "r+") as file:
            written = Transfer(*file._file.write(offset or 0, source))
            # Last, since the buffer may be a mapping of this very file.
            if offset is None and file.size() > written:
                os.ftruncate(descriptor, written)
            return written
    finally:
        os.close(descriptor)


def map(path: Path) -> memoryview:
    """The whole file, with no copy if it is in local DRAM. Writing changes only this view."""
    with File(path) as file:
        return memoryview(file._file.map()[0])


def read_batch(paths: Iterable[Path]) -> list[memoryview]:
    """The bytes of each file, read-only. They share memory, which lasts until all are dropped."""
    return _native.read_batch(listed(paths))


def prefetch(path: Path, offset: int = 0, length: int | None = None) -> None:
    """Starts bringing a range, by default the whole file, into this node's memory."""
    start = _count("offset", offset)
    stop = _LARGEST_FILE if length is None else start + _count("length", length)
    with File(path) as file:
        file._file.prefetch(start, min(stop, _LARGEST_FILE))


def locate(path: Path) -> list[Location]:
    """Where the file's committed bytes are, in order. Empty off a volume."""
    with File(path) as file:
        return [Location(*found) for found in file._file.locate()]


def node_name(path: Path) -> str | None:
    """The node that serves this file or folder to this process. None off a volume."""
    return _native.node_name(path)


def version(path: Path) -> int | None:
    """A number that changes when the file is written or replaced. None if there is no file."""
    return _native.version(path)


def wait_for_change(path: Path, since: int | None = None, timeout: float | None = None) -> int:
    """Waits until there is a file whose `version` is not `since`, and returns that version.

    Raises TimeoutError after `timeout` seconds.
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout is {timeout}; give 0 or more seconds, or None")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        pause = min(_SIGNAL_SECONDS, max(deadline - time.monotonic(), 0))
        if (changed := _native.wait_for_change(path, since, math.ceil(pause * 1000))) is not None:
            return changed
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{os.fspath(path)} did not change within {timeout} s")


def absolute(path: Path) -> str:
    """For use after the caller may have changed folder. Unlike abspath, it respects symlinks."""
    return os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def listed(items: Iterable[_Item]) -> list[_Item]:
    if isinstance(items, str | bytes):
        raise TypeError(f"expected a list, not the one name {items!r}")
    return list(items)


def _count(name: str, value: int) -> int:
    if not 0 <= value <= _LARGEST_FILE:
        raise ValueError(f"{name} is {value}; it must be from 0 to 2**63 - 1")
    return value


def _first(buffer: object, length: int | None) -> Memory:
    memory = memory_of(buffer)
    return memory if length is None else memory.slice(0, _count("length", length))
