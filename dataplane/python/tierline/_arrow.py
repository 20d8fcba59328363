"""Arrow IPC files (Feather version 2). Only metadata is parsed, as File.fbs and Message.fbs say."""

from collections.abc import Iterable
from dataclasses import dataclass

from ._arrow_batch import Batch, Column, Wanted
from ._arrow_schema import Field, read_schema
from ._files import Path, listed
from ._flatbuffer import Malformed, Table
from ._native import Memory
from ._source import Source
from ._tensor import Tensor
from .errors import UnsupportedError

_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_BLOCK = "qi4xq"  # Offset, length of the metadata, length of the body.
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_METADATA_V5 = 4
_LARGEST_METADATA = 256 << 20


@dataclass(frozen=True)
class ArrowTable:
    """`batches[i][name]` is a column where it lies. `table[name]` is all of it, as one tensor."""

    names: list[str]
    num_rows: int
    batches: list[dict[str, Column]]

    def __getitem__(self, name: str) -> Tensor:
        """It copies only if the file has several record batches."""
        if name not in self.names:
            raise KeyError(f"there is no column {name!r} among {self.names}")
        if not self.batches:
            raise UnsupportedError("the file has no record batch; check num_rows first")
        first, *others = chunks = [batch[name].tensor() for batch in self.batches]
        if not others:
            return first
        memory, end = Memory.allocate(sum(chunk.nbytes for chunk in chunks), first._memory.gpu), 0
        for chunk in chunks:
            memory.slice(end, chunk.nbytes).fill(chunk._memory)
            end += chunk.nbytes
        return Tensor(memory, first._dtype, (self.num_rows, *first.shape[1:]), "copied")


def open_arrow(
    path: Path,
    device: object = "cpu",
    *,
    columns: Iterable[str] | None = None,
    shared: bool = False,
) -> ArrowTable:
    """The columns of an uncompressed Arrow IPC file, in host or GPU memory, as they are stored.

    Only those in `columns` are fetched. `shared` is as for `load_safetensors`.
    """
    with Source(path, device, shared) as source:
        try:
            reader = _Reader(source)
            table = reader.table(None if columns is None else listed(columns))
        except Malformed as error:
            raise source.damaged(str(error)) from None
        except UnsupportedError as error:
            raise UnsupportedError(f"{source.path}: {error}") from None
        fetched = source.fetch([buffer.span for buffer in reader.wanted], whole=columns is None)
    for buffer, (memory, route) in zip(reader.wanted, fetched, strict=True):
        setattr(buffer.column, buffer.attribute, Tensor(memory, buffer.dtype, buffer.shape, route))
    return table


class _Reader:
    """Makes columns that have no tensors yet, and lists in `wanted` the buffers that they need."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.wanted: list[Wanted] = []
        self._dictionaries: dict[int, Column] = {}
        if source.read(0, 6) != _MAGIC:
            raise Malformed(
                "it is not in Arrow's IPC file format, which pyarrow.ipc.new_file writes"
            )
        if source.size < 18 or (tail := source.read(source.size - 10, 10))[4:] != _MAGIC:
            raise Malformed("it is truncated: it has no footer")
        length = int.from_bytes(tail[:4], "little")
        self._footer = Table(self._metadata(source.size - 10 - length, length))
        self._fields = read_schema(self._footer.required(1), length)

    def table(self, names: list[str] | None) -> ArrowTable:
        present = [field.name for field in self._fields]
        names = present if names is None else names
        chosen = set(names)
        if missing := chosen.difference(present):
            raise KeyError(f"{self._source.path} has no column {sorted(missing)}, only {present}")
        if sum(name in chosen for name in present) > len(chosen):
            raise UnsupportedError("two columns have one name; rename one, or choose columns=")
        batches, rows = [], 0
        for block in self._footer.structs(3, _BLOCK):
            batch = Batch(*self._message(block, _RECORD_BATCH), self._dictionary)
            columns = {}
            for field in self._fields:
                if field.name in chosen:
                    columns[field.name] = batch.take(field)
                else:
                    batch.skip(field)
            batches.append(columns)
            rows += batch.rows
            self.wanted += batch.wanted
        return ArrowTable(names, rows, batches)

    def _dictionary(self, number: int, field: Field) -> Column:
        if number not in self._dictionaries:
            blocks = self._footer.structs(2, _BLOCK)
            messages = (self._message(block, _DICTIONARY_BATCH) for block in blocks)
            parts = [(header, body) for header, body in messages if header.number(0, "q") == number]
            if not parts:
                raise Malformed(f"the dictionary of column {field.name!r} is missing")
            if len(parts) > 1:
                raise UnsupportedError(
                    f"the dictionary of column {field.name!r} is in parts; write it without deltas"
                )
            header, body = parts[0]
            batch = Batch(header.required(1), body, self._dictionary)
            self._dictionaries[number] = batch.take(field)
            self.wanted += batch.wanted
        return self._dictionaries[number]

    def _message(self, block: tuple[int, ...], kind: int) -> tuple[Table, range]:
        offset, length, body_length = block
        body = range(offset + length, offset + length + body_length)
        if body_length < 0 or body.stop > self._source.size:
            raise Malformed("a batch lies outside the file")
        data = self._metadata(offset, length)
        message = Table(data[8:] if data.startswith(_CONTINUATION) else data[4:])
        if (version := message.number(0, "h")) != _METADATA_V5:
            raise UnsupportedError(f"its metadata is V{version + 1}, not V5; rewrite it")
        if message.number(1, "B") != kind:
            raise Malformed("its footer points to the wrong kind of message")
        return message.required(2), body

    def _metadata(self, offset: int, length: int) -> bytes:
        if offset < 0 or not 0 < length <= _LARGEST_METADATA:
            raise Malformed(f"it claims {length} bytes of metadata at offset {offset}")
        return self._source.read(offset, length)
