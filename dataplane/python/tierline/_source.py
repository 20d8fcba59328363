"""Brings chosen ranges of a file to a device by the cheapest way. It knows no format."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from . import _native
from ._files import Path
from ._native import ALIGNMENT, Memory
from ._tensor import copy_of, gpu_of
from .errors import FormatError

# Runs that are closer than this cost less to read with their gaps than one by one.
_SEPARATE_READ_STRIDE = 1 << 20
_BAND_BYTES = 16 << 20


class Span(NamedTuple):
    """`runs` runs of `length` bytes, `stride` apart, wanted end to end. A GPU needs `alignment`."""

    offset: int
    length: int
    alignment: int = 1
    runs: int = 1
    stride: int = 0

    @property
    def nbytes(self) -> int:
        return self.length * self.runs


class Fetched(NamedTuple):
    memory: Memory
    route: str | None


class Source:
    """One open file, so that its header and its data are of one version despite a rename."""

    def __init__(self, path: Path, device: object, shared: bool) -> None:
        self.path = os.fspath(path)
        self._gpu, self._shared = gpu_of(device), shared
        if shared and self._gpu is None:
            raise ValueError("shared=True maps the GPU tier's copy; also pass device='cuda:N'")
        self._file = _native.File(path, "r")
        self.size = self._file.size()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def damaged(self, why: str) -> FormatError:
        return FormatError(f"{self.path}: {why}; write or download the file again")

    def read(self, offset: int, length: int) -> bytes:
        if min(offset, length) < 0 or offset + length > self.size:
            raise self._truncated(offset + length)
        data = bytearray(length)
        self._fill(offset, Memory.borrow(data))
        return bytes(data)

    def fetch(self, spans: Sequence[Span], whole: bool) -> list[Fetched]:
        """`whole` says that the spans are most of the file."""
        if (mapped := self._map(whole)) is None:
            return self._read_spans(spans)
        return [self._cut(mapped, span) for span in spans]

    def _map(self, whole: bool) -> Fetched | None:
        if self._gpu is not None:
            return Fetched(*self._file.map_shared(self._gpu)) if self._shared else None
        mapped = self._file.map() if whole else self._file.map_in_place()
        return mapped and Fetched(*mapped)

    def _cut(self, mapped: Fetched, span: Span) -> Fetched:
        if mapped.memory.nbytes < self.size:
            raise self._truncated(self.size)
        if span.runs > 1:
            return self._read_spans([span])[0]
        memory = mapped.memory.slice(span.offset, span.length)
        # A GPU faults on a misaligned element. A CPU does not, and the safetensors package gives
        # PyTorch such tensors too: older files, distilgpt2 among them, have no other kind.
        if self._gpu is not None and memory.address % span.alignment:
            return Fetched(copy_of(memory, self._gpu), "copied")
        return Fetched(memory, mapped.route)

    def _read_spans(self, spans: Sequence[Span]) -> list[Fetched]:
        """One allocation serves all, since a GPU rounds each one up, and is slow to make it."""
        places, end = {}, 0
        for index in sorted(range(len(spans)), key=lambda index: spans[index].offset):
            places[index] = end
            end += spans[index].nbytes + -spans[index].nbytes % ALIGNMENT
        memory = Memory.allocate(end, self._gpu)
        routes: dict[int, str | None] = {}
        for group in _neighbours(spans, places):
            first, last = spans[group[0]], spans[group[-1]]
            start = places[group[0]]
            target = memory.slice(start, places[group[-1]] + last.nbytes - start)
            many_runs = first.runs > 1
            route = self._gather(first, target) if many_runs else self._fill(first.offset, target)
            routes.update(dict.fromkeys(group, route))
        return [
            Fetched(memory.slice(places[index], span.nbytes), routes[index])
            for index, span in enumerate(spans)
        ]

    def _gather(self, span: Span, target: Memory) -> str | None:
        per_band = 1 if span.stride >= _SEPARATE_READ_STRIDE else _BAND_BYTES // span.stride
        per_band = min(per_band, span.runs)
        band = Memory.allocate((per_band - 1) * span.stride + span.length, None)
        view, route = memoryview(band), None
        for first in range(0, span.runs, per_band):
            runs = min(per_band, span.runs - first)
            wanted = band.slice(0, (runs - 1) * span.stride + span.length)
            route = self._fill(span.offset + first * span.stride, wanted)
            for run in range(1, runs):
                packed, spread = run * span.length, run * span.stride
                view[packed : packed + span.length] = view[spread : spread + span.length]
            target.slice(first * span.length, runs * span.length).fill(
                band.slice(0, runs * span.length)
            )
        return route

    def _fill(self, offset: int, target: Memory) -> str | None:
        if target.nbytes == 0:
            return None
        count, route, _ = self._file.read(offset, target)
        if count < target.nbytes:
            raise self._truncated(offset + target.nbytes)
        return "copied" if route == "lent" else route

    def _truncated(self, needed: int) -> FormatError:
        return self.damaged(f"it is truncated: {needed} bytes are needed, of {self._file.size()}")


def _neighbours(spans: Sequence[Span], places: dict[int, int]) -> Iterator[list[int]]:
    """Groups the spans that one read can fill: those as far apart in memory as in the file."""
    group: list[int] = []
    for index, place in places.items():
        if group:
            span, last = spans[index], spans[group[-1]]
            same_shift = span.offset - place == last.offset - places[group[-1]]
            if not same_shift or span.runs > 1 or last.runs > 1:
                yield group
                group = []
        group.append(index)
    if group:
        yield group
