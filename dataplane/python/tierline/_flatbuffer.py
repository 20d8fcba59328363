"""Reads FlatBuffers tables, in which Arrow keeps its metadata. Every access is checked."""

import struct
from typing import Any


class Malformed(Exception):
    """The text says what is wrong, and the caller adds which file."""


class Table:
    """Fields are numbered in the order of their schema. A union takes two: its tag, its table."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)
        self._vtable = self._start - self._unpack("i", self._start)[0]

    def number(self, field: int, code: str, default: int = 0) -> int:
        at = self._find(field)
        return default if at is None else int(self._unpack(code, at)[0])

    def table(self, field: int) -> "Table | None":
        at = self._find(field)
        return None if at is None else Table(self._data, at)

    def required(self, field: int) -> "Table":
        if (table := self.table(field)) is None:
            raise Malformed("its metadata lacks a required part")
        return table

    def tables(self, field: int) -> list["Table"]:
        return [Table(self._data, at) for at in self._vector(field, 4)]

    def structs(self, field: int, code: str) -> list[tuple[int, ...]]:
        return [self._unpack(code, at) for at in self._vector(field, struct.calcsize("<" + code))]

    def text(self, field: int) -> str:
        places = self._vector(field, 1)
        return self._data[places.start : places.stop].decode(errors="replace")

    def _find(self, field: int) -> int | None:
        slot = 4 + 2 * field
        if slot >= self._unpack("H", self._vtable)[0]:
            return None
        offset: int = self._unpack("H", self._vtable + slot)[0]
        return self._start + offset if offset else None

    def _vector(self, field: int, item_bytes: int) -> range:
        if (at := self._find(field)) is None:
            return range(0)
        first = self._follow(at) + 4
        end = first + item_bytes * self._unpack("I", first - 4)[0]
        if end > len(self._data):
            raise Malformed("a list runs past the end of its metadata")
        return range(first, end, item_bytes)

    def _follow(self, pointer: int) -> int:
        return pointer + int(self._unpack("I", pointer)[0])

    def _unpack(self, code: str, at: int) -> tuple[Any, ...]:
        if not 0 <= at <= len(self._data) - struct.calcsize("<" + code):
            raise Malformed("its metadata points outside itself")
        return struct.unpack_from("<" + code, self._data, at)
