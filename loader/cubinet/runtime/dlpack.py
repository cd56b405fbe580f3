"""Makes a DLPack tensor that has a shape and strides, and no memory."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from cubinet.format.dtypes import BITS
from cubinet.format.view import View

_CUDA = 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "float8_e4m3fn": 10, "float8_e5m": 12}
_MANAGED_TENSOR = "PiiiBBHPPQPP"  # DLManagedTensor's fields
_HEADER_SIZE = struct.calcsize(_MANAGED_TENSOR)
_CAPSULE_NAME = ctypes.create_string_buffer(b"dltensor")


class _CFunctions(NamedTuple):
    malloc: Callable[[int], int]
    free: int | None  # its address
    new_capsule: Callable[..., object]


@cache
def _c() -> _CFunctions:
    process, pointer = ctypes.CDLL(None), ctypes.c_void_p
    return _CFunctions(
        malloc=ctypes.PYFUNCTYPE(pointer, ctypes.c_size_t)(("malloc", process)),
        free=ctypes.cast(process.free, pointer).value,
        new_capsule=ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, pointer)(("PyCapsule_New", ctypes.pythonapi)),
    )


def capsule(view: View, gpu: int) -> object:
    """The header, the shape and the strides lie in one block, so `free` is all the deleter that it needs."""
    c, rank = _c(), len(view.shape)
    size = _HEADER_SIZE + 16 * rank
    address = c.malloc(size)
    shape_at, strides_at = address + _HEADER_SIZE, address + _HEADER_SIZE + 8 * rank
    dtype = _TYPE_CODES[view.dtype.rstrip("0123456789")], BITS[view.dtype], 1  # code, bits and lanes
    tensor = 0, _CUDA, gpu, rank, *dtype, shape_at, strides_at, 0  # from the data pointer to the byte offset
    manager = 0, c.free
    packed = struct.pack(f"{_MANAGED_TENSOR}{2 * rank}q", *tensor, *manager, *view.shape, *view.strides)
    ctypes.memmove(address, packed, size)
    return c.new_capsule(address, _CAPSULE_NAME, None)
