"""Memory with a dtype and a shape, going to and coming from frameworks by DLPack."""

import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any

from . import _dtypes, _native
from ._dtypes import DType, Shape
from ._native import Memory
from .errors import UnsupportedError

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
# TensorFlow assumes this without checking, and aborts later. JAX wants it too.
_LEGACY_ALIGNMENT = 64


class Tensor:
    """A dense, row-major array in host or GPU memory. Any `from_dlpack` takes it.

    `route` tells how its bytes came: "lent" means that they are the DRAM tier's own pages.
    """

    __slots__ = ("_dtype", "_memory", "route", "shape")

    def __init__(
        self, memory: Memory, dtype: DType, shape: Shape, route: str | None = None
    ) -> None:
        self._memory = memory
        self._dtype = dtype
        self.shape = shape
        self.route = route

    @property
    def dtype(self) -> str:
        return self._dtype.name

    @property
    def device(self) -> str:
        return "cpu" if self._memory.gpu is None else f"cuda:{self._memory.gpu}"

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def data_ptr(self) -> int:
        return self._memory.address

    def __repr__(self) -> str:
        return f"tierline.Tensor({self.dtype}{list(self.shape)}, device={self.device!r})"

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._memory.gpu
        return (_DLPACK_CPU, 0) if gpu is None else (_DLPACK_CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The bytes are already in place, so no stream has to wait for them.

        A caller that gives no `max_version` may be TensorFlow or JAX, and gets a copy if the
        bytes are not aligned to 64.
        """
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor is on {self.device}; move it with .to(device) first")
        versioned = max_version is not None and max_version[0] >= 1
        misaligned = not versioned and self.data_ptr() % _LEGACY_ALIGNMENT != 0
        if misaligned and copy is False:
            raise BufferError(f"the tensor is not aligned to {_LEGACY_ALIGNMENT}; allow a copy")
        return self._capsule(versioned, copied=misaligned or bool(copy))

    def _capsule(self, versioned: bool, copied: bool) -> object:
        memory = copy_of(self._memory, self._memory.gpu) if copied else self._memory
        dtype, shape = _dtypes.to_dlpack(self._dtype, self.shape)
        return _native.to_capsule(memory, dtype, shape, versioned, copied)

    def to(self, device: object) -> "Tensor":
        """This tensor if it is on `device`, and otherwise a copy there."""
        gpu = gpu_of(device)
        if gpu == self._memory.gpu:
            return self
        return Tensor(copy_of(self._memory, gpu), self._dtype, self.shape)

    def tobytes(self) -> bytes:
        return bytes(self.to("cpu")._memory)

    def torch(self) -> Any:
        """Never a copy, also with a PyTorch too old to ask for a versioned capsule."""
        capsule = self._capsule(versioned=False, copied=False)
        return importlib.import_module("torch").from_dlpack(capsule)

    def numpy(self) -> Any:
        numpy = importlib.import_module("numpy")
        if not hasattr(numpy, self.dtype):
            raise UnsupportedError(f"NumPy has no {self.dtype}; use .torch() or .jax()")
        return numpy.from_dlpack(self)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        return importlib.import_module("numpy").array(self.numpy(), dtype=dtype, copy=copy)

    def jax(self) -> Any:
        return importlib.import_module("jax.dlpack").from_dlpack(self)

    def tensorflow(self) -> Any:
        dlpack = importlib.import_module("tensorflow").experimental.dlpack
        return dlpack.from_dlpack(self.__dlpack__())


def empty(shape: int | Sequence[int], dtype: object = "uint8", device: object = "cpu") -> Tensor:
    """A new tensor to read into. `dtype` is a name, or a dtype of PyTorch or NumPy."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _dtypes.BY_NAME:
        raise UnsupportedError(f"dtype {dtype!r} is not one of {', '.join(_dtypes.BY_NAME)}")
    element = _dtypes.BY_NAME[name]
    if min(shape, default=0) < 0 or element.bits_in(shape) % 8:
        raise ValueError(f"{name}{list(shape)} is not a whole number of bytes")
    return Tensor(Memory.allocate(element.bits_in(shape) // 8, gpu_of(device)), element, shape)


def gpu_of(device: object) -> int | None:
    """The ordinal of "cuda:N", of a torch.device or of a number. None for "cpu"."""
    text = str(device)
    if text in ("cpu", "cpu:0"):
        return None
    if text == "cuda":
        torch = sys.modules.get("torch")
        return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    if not (match := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", text)):
        raise ValueError(f"device {device!r} is not 'cpu', 'cuda' or 'cuda:N'")
    return int(match[1])


def copy_of(source: Memory, gpu: int | None) -> Memory:
    copy = Memory.allocate(source.nbytes, gpu)
    copy.fill(source)
    return copy


def memory_of(buffer: object) -> Memory:
    """Borrows the bytes of anything that has the buffer protocol or DLPack."""
    if isinstance(buffer, Tensor):
        return buffer._memory
    if getattr(getattr(buffer, "dtype", None), "hasobject", False):
        raise TypeError("the array holds Python objects; pass one of numbers")
    try:
        return Memory.borrow(buffer)
    except (TypeError, BufferError):
        return _native.from_capsule(_capsule_of(buffer))[0]


def tensor_of(array: Any) -> Tensor:
    """Borrows a framework's tensor, to read it."""
    if isinstance(array, Tensor):
        return array
    if _is_lazy(array):
        array = array.resolve_conj().resolve_neg()
    memory, dtype, shape = _native.from_capsule(_capsule_of(array))
    return Tensor(memory, *_dtypes.from_dlpack(dtype, shape))


def _is_lazy(array: Any) -> bool:
    """PyTorch can flag a tensor as negated or conjugated. Its bytes are then not its values."""
    return hasattr(array, "is_neg") and bool(array.is_neg() or array.is_conj())


def _capsule_of(array: Any) -> object:
    if _is_lazy(array):
        raise UnsupportedError("the tensor is a lazy view; use .resolve_conj().resolve_neg()")
    if getattr(array, "requires_grad", False):
        array = array.detach()
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"expected a tensor or an array, not {type(array).__name__}")
    try:
        return array.__dlpack__(max_version=(1, 1))
    except TypeError:
        return array.__dlpack__()
