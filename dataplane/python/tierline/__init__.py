"""Files on a tierline volume as bytes and tensors, in host or GPU memory.

Every call takes an ordinary path, and works off a volume too, by ordinary I/O.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._arrow import ArrowTable, open_arrow
from ._arrow_batch import Column
from ._background import Handle
from ._files import (
    File,
    Location,
    Transfer,
    locate,
    map,
    node_name,
    prefetch,
    read_batch,
    read_into,
    read_into_async,
    version,
    wait_for_change,
    write,
)
from ._load import Shard, Slice, Tensors, load_safetensors
from ._native import VERSION
from ._save import save_safetensors
from ._shards import plan_shards
from ._tensor import Tensor, empty
from .errors import (
    AgentError,
    BufferTooSmallError,
    ForkedError,
    FormatError,
    GpuError,
    GpuFullError,
    NoGpuError,
    NotContiguousError,
    ReadOnlyBufferError,
    SharingOffError,
    TierlineError,
    UnsupportedError,
)

__version__ = VERSION

__all__ = [
    "AgentError",
    "ArrowTable",
    "BufferTooSmallError",
    "Column",
    "File",
    "ForkedError",
    "FormatError",
    "GpuError",
    "GpuFullError",
    "Handle",
    "Location",
    "NoGpuError",
    "NotContiguousError",
    "ReadOnlyBufferError",
    "Shard",
    "SharingOffError",
    "Slice",
    "Tensor",
    "Tensors",
    "TierlineError",
    "Transfer",
    "UnsupportedError",
    "empty",
    "load_safetensors",
    "locate",
    "map",
    "node_name",
    "open_arrow",
    "plan_shards",
    "prefetch",
    "read_batch",
    "read_into",
    "read_into_async",
    "save_safetensors",
    "version",
    "wait_for_change",
    "write",
]

if TYPE_CHECKING:
    from . import dataset as dataset
else:

    def __getattr__(name: str) -> ModuleType:
        """`tierline.dataset` imports PyTorch, so it loads on first use."""
        if name != "dataset":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".dataset", __name__)
