"""Element types, by their names in PyTorch, safetensors and DLPack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .errors import UnsupportedError


class DType(NamedTuple):
    name: str
    safetensors: str
    code: int  # DLPack's
    bits: int

    @property
    def alignment(self) -> int:
        return max(self.bits // 8, 1)

    def bits_in(self, shape: Sequence[int]) -> int:
        return self.bits * math.prod(shape)


ALL = [
    *(DType(f"int{bits}", f"I{bits}", 0, bits) for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", f"U{bits}", 1, bits) for bits in (8, 16, 32, 64)),
    *(DType(f"float{bits}", f"F{bits}", 2, bits) for bits in (16, 32, 64)),
    DType("bfloat16", "BF16", 4, 16),
    DType("complex64", "C64", 5, 64),
    DType("bool", "BOOL", 6, 8),
    DType("float8_e4m3fn", "F8_E4M3", 10, 8),
    DType("float8_e4m3fnuz", "F8_E4M3FNUZ", 11, 8),
    DType("float8_e5m2", "F8_E5M2", 12, 8),
    DType("float8_e5m2fnuz", "F8_E5M2FNUZ", 13, 8),
    DType("float8_e8m0fnu", "F8_E8M0", 14, 8),
    DType("float6_e2m3fn", "F6_E2M3", 15, 6),
    DType("float6_e3m2fn", "F6_E3M2", 16, 6),
    DType("float4_e2m1fn", "F4", 17, 4),
]
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL}
_BY_DLPACK = {(dtype.code, dtype.bits): dtype for dtype in ALL}
UINT8 = BY_NAME["uint8"]

DLPackType = tuple[int, int, int]  # code, bits, lanes
Shape = tuple[int, ...]


def to_dlpack(dtype: DType, shape: Shape) -> tuple[DLPackType, Shape]:
    """PyTorch takes 4-bit floats only in pairs, which halves the last dimension."""
    if dtype.bits == 4 and shape and shape[-1] % 2 == 0:
        return (dtype.code, 4, 2), (*shape[:-1], shape[-1] // 2)
    return (dtype.code, dtype.bits, 1), shape


def from_dlpack(dlpack: DLPackType, shape: Sequence[int]) -> tuple[DType, Shape]:
    code, bits, lanes = dlpack
    if (code, bits) not in _BY_DLPACK:
        raise UnsupportedError(
            f"safetensors has no dtype for DLPack's type {code} of {bits} bits; convert the tensor"
        )
    unpacked = (*shape[:-1], math.prod(shape[-1:]) * lanes) if lanes > 1 else tuple(shape)
    return _BY_DLPACK[code, bits], unpacked
