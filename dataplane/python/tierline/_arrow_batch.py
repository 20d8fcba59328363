"""One Arrow record batch: finds each column's buffers, and checks that they are in the file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ._arrow_schema import Field
from ._dtypes import UINT8, DType, Shape
from ._flatbuffer import Malformed, Table
from ._source import Span
from ._tensor import Tensor
from .errors import UnsupportedError

T = TypeVar("T")


@dataclass
class Column:
    """A column of one record batch, as Arrow lays it out.

    `validity` has a bit for each row, least significant first, and is None when nothing is null.
    The `values` of a bool column are such bits too, and those of a dictionary column are indices.
    What `offsets` and indices hold is not checked, since that would mean reading them.
    """

    name: str
    type: str
    length: int
    null_count: int
    validity: Tensor | None = None
    offsets: Tensor | None = None
    values: Tensor | None = None
    children: tuple["Column", ...] = ()
    dictionary: "Column | None" = None
    list_size: int | None = None

    def tensor(self) -> Tensor:
        """A row for each row, if the column has a fixed width and no nulls."""
        if self.null_count:
            raise UnsupportedError(f"column {self.name!r} has nulls; use .values and .validity")
        if self.list_size is not None:
            items = self.children[0].tensor()
            shape = (self.length, self.list_size, *items.shape[1:])
            memory = items._memory.slice(0, items._dtype.bits_in(shape) // 8)
            return Tensor(memory, items._dtype, shape, items.route)
        if self.values is None or self.offsets is not None or self.type == "bool":
            raise UnsupportedError(
                f"column {self.name!r} is of type {self.type}; use .values, .offsets and .children"
            )
        return self.values

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor().__dlpack_device__()


@dataclass
class Wanted:
    """A buffer to fetch, and the attribute of a column that it becomes."""

    column: Column
    attribute: str
    span: Span
    dtype: DType
    shape: Shape


class Batch:
    """Columns must be taken or skipped in the order of the schema."""

    def __init__(
        self, header: Table, body: range, dictionary: Callable[[int, Field], Column]
    ) -> None:
        if header.table(3) is not None:
            raise UnsupportedError(
                "it is compressed, so its columns cannot be mapped; "
                "write it with compression='uncompressed'"
            )
        self.rows = header.number(0, "q")
        if self.rows < 0:
            raise Malformed(f"a batch has {self.rows} rows")
        self.wanted: list[Wanted] = []
        self._body, self._dictionary = body, dictionary
        self._nodes = iter(header.structs(1, "qq"))
        self._buffers = iter(header.structs(2, "qq"))
        self._variadic_counts = iter(header.structs(4, "q"))

    def skip(self, field: Field) -> None:
        _next(self._nodes)
        count = field.has_validity + bool(field.offsets) + bool(field.values)
        count += field.other_buffers or 0
        for _ in range(count + (_next(self._variadic_counts)[0] if field.is_variadic else 0)):
            _next(self._buffers)
        for child in field.children:
            self.skip(child)

    def take(self, field: Field) -> Column:
        column = self._column(field, self.rows)
        if column.length != self.rows:
            raise Malformed(f"column {field.name!r} is longer than its batch")
        return column

    def _column(self, field: Field, least_rows: int) -> Column:
        if field.other_buffers is not None:
            raise UnsupportedError(
                f"column {field.name!r} is of type {field.type}; cast it, or skip it by columns="
            )
        rows, nulls = _next(self._nodes)
        if not 0 <= nulls <= rows or rows < least_rows:
            raise Malformed(f"column {field.name!r} claims {rows} rows and {nulls} nulls")
        column = Column(field.name, field.type, rows, nulls)
        bitmap = ((rows + 7) // 8,)
        if field.has_validity and nulls:
            self._want(column, "validity", UINT8, bitmap)
        elif field.has_validity:
            _next(self._buffers)
        if field.offsets:
            self._want(column, "offsets", field.offsets, (rows + 1 if rows else 0,))
        if field.values:
            shape = (rows,) if field.width is None else (rows, field.width)
            shape_or_all = None if field.offsets else bitmap if field.type == "bool" else shape
            self._want(column, "values", field.values, shape_or_all)
        if field.type == "fixed_size_list":
            column.list_size = field.width
        child_rows = 0 if field.offsets else rows * (1 if field.width is None else field.width)
        column.children = tuple(self._column(child, child_rows) for child in field.children)
        if field.dictionary:
            column.dictionary = self._dictionary(*field.dictionary)
        return column

    def _want(self, column: Column, attribute: str, dtype: DType, shape: Shape | None) -> None:
        offset, length = _next(self._buffers)
        if min(offset, length) < 0 or self._body.start + offset + length > self._body.stop:
            raise Malformed(f"the {attribute} of column {column.name!r} lie outside their batch")
        shape = (length,) if shape is None else shape
        needed = dtype.bits_in(shape) // 8
        if needed > length:
            raise Malformed(
                f"column {column.name!r} has {length} bytes of {attribute}, of {needed}"
            )
        span = Span(self._body.start + offset, needed, dtype.alignment)
        self.wanted.append(Wanted(column, attribute, span, dtype, shape))


def _next(items: Iterator[T]) -> T:
    for item in items:
        return item
    raise Malformed("a batch has fewer buffers than its schema needs")
