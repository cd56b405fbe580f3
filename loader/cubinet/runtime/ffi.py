"""Loads artifacts' code, and makes the objects that their entries take."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from cubinet.errors import BundleError, Error
from cubinet.format.bundle import Catalog
from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import ENTRY, LIBRARY_FILE, Artifact
from cubinet.format.view import View

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    # On such a torch, importing tvm_ffi starts a C++ compiler.
    raise Error(f"torch {torch.__version__} is too old for TVM-FFI; Cubinet needs 2.11 or later")

import tvm_ffi

_CUDA = 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "float8_e4m3fn": 10, "float8_e5m": 12}
_MANAGED_TENSOR = "PiiiBBHPPQPP"  # DLPack's
_HEADER_SIZE = struct.calcsize(_MANAGED_TENSOR)
_libc = ctypes.CDLL(None)
_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_free = ctypes.cast(_libc.free, ctypes.c_void_p).value
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = ctypes.create_string_buffer(b"dltensor")

# Never emptied: a CUDA graph may hold a kernel long after its bundle was dropped.
_entries: dict[str, tuple[Any, Any]] = {}


def entry(artifact: Artifact, catalog: Catalog) -> Any:
    """The artifact's function. Its file is checked before it is loaded."""
    path, digest = catalog.library(artifact), artifact.digests[LIBRARY_FILE]
    if digest not in _entries:
        try:
            module = tvm_ffi.load_module(str(path))
        except RuntimeError as error:
            raise BundleError(f"cannot load {path}: {error}") from error
        _entries.setdefault(digest, (module, module[ENTRY]))
    return _entries[digest][1]


@lru_cache(maxsize=256)
def descriptor(view: View, gpu: int) -> Any:
    """A tensor at address zero. An entry checks it as any other, and adds the offset that it is given.

    One made for a plan thus serves every launch, whatever the rank of the caller's tensors.
    """
    shape, strides, name, _ = view
    size = _HEADER_SIZE + 16 * len(shape)
    address = _malloc(size)
    dtype = _TYPE_CODES[name.rstrip("0123456789")], 8 * ITEMSIZE[name], 1
    fields = 0, _CUDA, gpu, len(shape), *dtype, address + _HEADER_SIZE, address + size - 8 * len(shape), 0, 0, _free
    ctypes.memmove(address, struct.pack(f"{_MANAGED_TENSOR}{2 * len(shape)}q", *fields, *shape, *strides), size)
    return tvm_ffi.from_dlpack(_capsule(address, _CAPSULE_NAME, None))


def integers(values: Sequence[int]) -> Any:
    return tvm_ffi.Array(values)
