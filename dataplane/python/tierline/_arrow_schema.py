"""An Arrow schema, reduced to the buffers that each column has. Numbers are from Schema.fbs."""

from dataclasses import dataclass, field

from ._dtypes import BY_NAME, UINT8, DType
from ._flatbuffer import Malformed, Table
from .errors import UnsupportedError

_DEEPEST_NESTING = 64
_INT32, _INT64 = BY_NAME["int32"], BY_NAME["int64"]
_TYPES = [
    "none", "null", "int", "float", "binary", "string", "bool", "decimal", "date", "time",
    "timestamp", "interval", "list", "struct", "union", "fixed_size_binary", "fixed_size_list",
    "map", "duration", "large_binary", "large_string", "large_list", "run_end_encoded",
    "binary_view", "string_view", "list_view", "large_list_view",
]  # fmt: skip


@dataclass
class Field:
    """Its buffers are, in order: validity, offsets, values, and those that are not offered."""

    name: str
    type: str
    has_validity: bool = True
    offsets: DType | None = None
    values: DType | None = None
    width: int | None = None  # Values, or for a fixed-size list child rows, in each row.
    other_buffers: int | None = None  # Not None for a type that can only be skipped.
    is_variadic: bool = False
    children: list["Field"] = field(default_factory=list)
    dictionary: "tuple[int, Field] | None" = None


def read_schema(schema: Table, metadata_bytes: int) -> list[Field]:
    if schema.number(0, "h") != 0:
        raise UnsupportedError("it is big-endian; rewrite it on a little-endian machine")
    # Tables can be shared, so a small file could otherwise describe a vast schema.
    budget = iter(range(metadata_bytes // 4))

    def read(table: Table, depth: int) -> Field:
        if depth > _DEEPEST_NESTING or next(budget, None) is None:
            raise Malformed("its schema is nested too deeply")
        column = _typed(table.text(0), table.number(2, "B"), table.required(3))
        column.children = [read(child, depth + 1) for child in table.tables(5)]
        if column.type == "fixed_size_list" and len(column.children) != 1:
            raise Malformed(f"the list {column.name!r} does not have one type of item")
        if (encoding := table.table(4)) is None:
            return column
        indices = encoding.table(1)
        dtype = _integer(indices) if indices else _INT32
        dictionary = (encoding.number(0, "q"), column)
        return Field(column.name, "dictionary", values=dtype, dictionary=dictionary)

    return [read(table, 0) for table in schema.tables(1)]


def _typed(name: str, tag: int, details: Table) -> Field:
    if not 0 < tag < len(_TYPES):
        raise UnsupportedError(f"column {name!r} has the unknown type {tag}; rewrite it without")
    column = Field(name, _TYPES[tag])
    offsets = _INT64 if column.type.startswith("large") else _INT32
    match column.type.removeprefix("large_"):
        case "int":
            column.values = _integer(details)
            column.type = column.values.name
        case "float":
            column.values = _dtype(f"float{16 << details.number(0, 'B')}")
            column.type = column.values.name
        case "date":
            column.values = _INT64 if details.number(0, "h", default=1) else _INT32
        case "time":
            column.values = _dtype(f"int{details.number(1, 'i', default=32)}")
        case "timestamp" | "duration":
            column.values = _INT64
        case "bool":
            column.values = UINT8
        case "decimal":
            column.values, column.width = UINT8, details.number(2, "I", default=128) // 8
        case "interval":
            column.values, column.width = UINT8, 4 << details.number(0, "B")
        case "fixed_size_binary":
            column.values, column.width = UINT8, details.number(0, "I")
        case "binary" | "string":
            column.offsets, column.values = offsets, UINT8
        case "list" | "map":
            column.offsets = offsets
        case "fixed_size_list":
            column.width = details.number(0, "I")
        case "null":
            column.has_validity = False
        case "run_end_encoded":
            column.has_validity, column.other_buffers = False, 0
        case "union":
            is_dense = details.number(0, "h") != 0
            column.has_validity, column.other_buffers = False, 1 + is_dense
        case "binary_view" | "string_view":
            column.other_buffers, column.is_variadic = 1, True
        case "list_view":
            column.other_buffers = 2
    return column


def _integer(details: Table) -> DType:
    return _dtype(f"{'' if details.number(1, 'B') else 'u'}int{details.number(0, 'i')}")


def _dtype(name: str) -> DType:
    if name not in BY_NAME:
        raise Malformed(f"its schema has the impossible type {name}")
    return BY_NAME[name]
