"""Loads safetensors: one file or a sharded model, whole or in part."""

import errno
import math
import os
import pathlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ._dtypes import Shape
from ._files import Path, listed
from ._header import LARGEST_HEADER, Entry, is_text_map, parse_object, read_header
from ._source import Source, Span
from ._tensor import Tensor
from .errors import UnsupportedError

# In a folder, the first of these that matches exactly one file is the model.
_MODEL_FILES = [
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
]


@dataclass(frozen=True)
class Slice:
    """Indices `start` up to `stop` of dimension `dim`."""

    start: int
    stop: int
    dim: int = 0

    def bounds(self, size: int) -> tuple[int, int]:
        return self.start, self.stop


@dataclass(frozen=True)
class Shard:
    """Part `rank` of `world_size` along dimension `dim`, cut as `torch.tensor_split` cuts."""

    rank: int
    world_size: int
    dim: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not one of {self.world_size} ranks")

    def bounds(self, size: int) -> tuple[int, int]:
        each, longer = divmod(size, self.world_size)
        start = self.rank * each + min(self.rank, longer)
        return start, start + each + (self.rank < longer)


class Tensors(dict[str, Tensor]):
    """Tensors by name, with the `metadata` that was saved beside them."""

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}


def load_safetensors(
    path: Path,
    device: object = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Mapping[str, Slice | Shard] | None = None,
    shared: bool = False,
) -> Tensors:
    """Loads a .safetensors file, the shards that an .index.json names, or a model's folder.

    Only the tensors in `names` are loaded, and of those in `slices` only that part. Writing to a
    tensor changes neither the file nor another load. The exception is `shared=True`, which maps
    the GPU tier's one copy: never write to those tensors.
    """
    wanted = None if names is None else set(listed(names))
    slices = slices or {}
    loaded = Tensors()
    for shard, listed_here in _shards(pathlib.Path(path)).items():
        if wanted is not None and listed_here is not None and wanted.isdisjoint(listed_here):
            continue
        with Source(shard, device, shared) as source:
            _load_shard(source, listed_here, wanted, slices, loaded)
    if missing := sorted((slices.keys() if wanted is None else wanted) - loaded.keys()):
        raise KeyError(f"{os.fspath(path)} has no tensor named {', '.join(missing)}")
    return loaded


def _load_shard(
    source: Source,
    listed_here: list[str] | None,
    wanted: set[str] | None,
    slices: Mapping[str, Slice | Shard],
    loaded: Tensors,
) -> None:
    entries, metadata = read_header(source)
    parts = {}
    for name in entries if listed_here is None else listed_here:
        if name not in entries:
            raise source.damaged(f"its index says that it holds {name!r}, but it does not")
        if wanted is None or name in wanted:
            parts[name] = _part(name, entries[name], slices.get(name))
    whole = len(parts) == len(entries) and slices.keys().isdisjoint(parts)
    fetched = source.fetch([span for span, _ in parts.values()], whole)
    for (name, (_, shape)), (memory, route) in zip(parts.items(), fetched, strict=True):
        loaded[name] = Tensor(memory, entries[name].dtype, shape, route)
    loaded.metadata.update(metadata)


def _part(name: str, entry: Entry, cut: Slice | Shard | None) -> tuple[Span, Shape]:
    dtype, shape = entry.dtype, entry.shape
    if cut is None:
        return Span(entry.offset, entry.nbytes, dtype.alignment), shape
    if not isinstance(cut, Slice | Shard):
        raise TypeError(f"slices[{name!r}] must be a tierline.Slice or Shard, not {cut!r}")
    if not -len(shape) <= cut.dim < len(shape):
        raise IndexError(f"{name!r} has shape {list(shape)}, so no dimension {cut.dim}")
    dim = cut.dim % len(shape)
    start, stop = cut.bounds(shape[dim])
    if not 0 <= start <= stop <= shape[dim]:
        raise IndexError(f"{name!r} has shape {list(shape)}, which does not hold {cut}")

    step = dtype.bits_in(shape[dim + 1 :])
    bits = [start * step, (stop - start) * step, shape[dim] * step]
    if any(count % 8 for count in bits):
        raise UnsupportedError(f"{cut} of {name!r} would split a byte; move its bounds")
    skip, length, stride = (count // 8 for count in bits)
    runs = math.prod(shape[:dim])
    if length * runs == 0:
        skip, length, runs = 0, 0, 1
    elif length == stride:
        length, runs = length * runs, 1
    span = Span(entry.offset + skip, length, dtype.alignment, runs, stride)
    return span, (*shape[:dim], stop - start, *shape[dim + 1 :])


def _shards(path: pathlib.Path) -> Mapping[pathlib.Path, list[str] | None]:
    """The files to read, each with the tensors that an index expects in it."""
    if path.is_dir():
        path = _model_in(path)
    if path.suffix != ".json":
        return {path: None}
    shards: dict[pathlib.Path, list[str]] = {}
    with Source(path, "cpu", shared=False) as index:
        if index.size > LARGEST_HEADER:
            raise index.damaged(f"it has over {LARGEST_HEADER} bytes, too many for an index")
        files = parse_object(index, index.read(0, index.size), "it").get("weight_map", [])
        if not is_text_map(files):
            raise index.damaged("it has no weight_map from tensors' names to files")
        for name, file in files.items():
            if os.path.isabs(file) or ".." in file.split("/") or "\0" in file:
                raise index.damaged(f"its shard {file!r} is outside its folder")
            shards.setdefault(path.parent / file, []).append(name)
    return shards


def _model_in(folder: pathlib.Path) -> pathlib.Path:
    for pattern in _MODEL_FILES:
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    message = "the folder has no model.safetensors and no single index; name the file to load"
    raise FileNotFoundError(errno.ENOENT, message, str(folder))
