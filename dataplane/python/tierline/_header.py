"""The safetensors header: a little-endian u64, that many bytes of JSON, and then the data."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _dtypes
from ._dtypes import DType, Shape
from ._native import ALIGNMENT
from ._source import Source
from ._tensor import Tensor
from .errors import UnsupportedError

LARGEST_HEADER = 100_000_000  # The format's own limit.
_MOST_DIMENSIONS = 64  # NumPy's limit, and it keeps a hostile shape cheap to multiply.
_METADATA = "__metadata__"


class Entry(NamedTuple):
    dtype: DType
    shape: Shape
    offset: int  # From the start of the file.
    nbytes: int


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


def read_header(source: Source) -> Header:
    length = int.from_bytes(source.read(0, 8), "little")
    if length > LARGEST_HEADER:
        raise source.damaged(f"it is not safetensors: its header would be {length} bytes long")
    fields = parse_object(source, source.read(8, length), "its header")
    metadata = fields.pop(_METADATA, None)
    metadata = {} if metadata is None else metadata
    if not is_text_map(metadata):
        raise source.damaged(f"its {_METADATA} holds more than strings")
    entries = {name: _entry(source, name, entry, 8 + length) for name, entry in fields.items()}

    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if entry.offset != end:
            fault = "follows a hole" if entry.offset > end else "overlaps another"
            raise source.damaged(f"tensor {name!r} {fault}")
        end += entry.nbytes
    if end != source.size:
        fault = "it is truncated" if end > source.size else "it has a tail"
        raise source.damaged(f"{fault}: its header describes {end} bytes, of {source.size}")
    return Header(entries, metadata)


def parse_object(source: Source, text: bytes, what: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            raise ValueError("a name occurs twice")
        return fields

    try:
        fields = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise source.damaged(f"{what} is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise source.damaged(f"{what} is not a JSON object")
    return fields


def is_text_map(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(text, str) for pair in value.items() for text in pair
    )


def _entry(source: Source, name: str, fields: object, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(label), "shape": [*shape], "data_offsets": [start, stop]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)
        ):
            pass
        case _:
            raise source.damaged(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")
    if (dtype := _dtypes.BY_SAFETENSORS.get(label)) is None:
        raise source.damaged(f"tensor {name!r} has the unknown dtype {label!r}")
    if len(shape) > _MOST_DIMENSIONS:
        raise source.damaged(f"tensor {name!r} has over {_MOST_DIMENSIONS} dimensions")
    if dtype.bits_in(shape) != (stop - start) * 8:
        raise source.damaged(f"tensor {name!r} is {label}{shape}, but has {stop - start} bytes")
    return Entry(dtype, tuple(shape), data_start + start, stop - start)


def lay_out(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None
) -> tuple[bytes, list[Tensor]]:
    """The start of a file, and the tensors that follow it.

    The format allows no padding between tensors. So the header is padded, and the tensors whose
    sizes keep the next one aligned go first.
    """
    if metadata is not None and not is_text_map(metadata):
        raise TypeError("metadata must map strings to strings")
    fields: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    ordered = sorted(tensors.items(), key=lambda item: _rank(item[1].nbytes), reverse=True)
    end = 0
    for name, tensor in ordered:
        if not isinstance(name, str) or name == _METADATA:
            raise ValueError(f"a tensor's name must be a string other than {_METADATA}: {name!r}")
        if tensor._dtype.bits_in(tensor.shape) % 8:
            raise UnsupportedError(f"tensor {name!r} is not a whole number of bytes; pad it")
        offsets = [end, end := end + tensor.nbytes]
        dtype = tensor._dtype.safetensors
        fields[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > LARGEST_HEADER:
        raise UnsupportedError(f"the header would pass {LARGEST_HEADER} bytes; save several files")
    return len(text).to_bytes(8, "little") + text, [tensor for _, tensor in ordered]


def _rank(nbytes: int) -> tuple[int, int]:
    return math.gcd(nbytes, ALIGNMENT), nbytes
