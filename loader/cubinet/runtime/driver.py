"""Asks the CUDA driver, through cuda-python. Every answer's error code is checked."""

import ctypes
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from cubinet.errors import LaunchError
from cubinet.selection.device import OLDEST_DRIVER, PORTABLE_CLUSTER


class Partition(NamedTuple):
    """The part of a GPU that this process may use: all of it, unless under MIG, MPS or a green context."""

    multiprocessors: int
    largest_cluster: int


@cache
def _bindings() -> ModuleType:
    """Imported at the first launch, since that takes several times as long as opening a bundle."""
    from cuda.bindings import driver

    return driver


def _ask(function: str, *args: object) -> Any:
    status, answer = getattr(_bindings(), function)(*args)
    if status != _bindings().CUresult.CUDA_SUCCESS:
        raise LaunchError(f"the CUDA driver's {function} failed with {status.name}")
    return answer


def version() -> int:
    """12080 for CUDA 12.8."""
    return _ask("cuDriverGetVersion")


def has_context() -> bool:
    """Whether this thread has one. Asking makes none."""
    return int(_ask("cuCtxGetCurrent")) != 0


def most_shared_memory(gpu: int) -> int:
    """The bytes that one block can ask for."""
    attribute = _bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return _ask("cuDeviceGetAttribute", attribute, _ask("cuDeviceGet", gpu))


def partition(gpu: int) -> Partition:
    """That of this thread's context if it is on that GPU, and otherwise the device's."""
    device, kind = _ask("cuDeviceGet", gpu), _bindings().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    if has_context() and int(_ask("cuCtxGetDevice")) == int(device):
        resource = _ask("cuCtxGetDevResource", _ask("cuCtxGetCurrent"), kind)
    else:
        resource = _ask("cuDeviceGetDevResource", device, kind)
    count = resource.sm.smCount
    # From CUDA 13 on the driver also says how many of them are sure to be close enough to form a cluster.
    together = getattr(resource.sm, "smCoscheduledAlignment", 0) or count
    return Partition(count, min(PORTABLE_CLUSTER, count, together))


@cache
def _runtime(major: int) -> ctypes.CDLL:
    """The very library that artifacts link to, by ctypes.

    cuda-python has a runtime of its own and of one major version. It also took 109 ms to find this one, in a first
    result of 33.
    """
    library = ctypes.CDLL(f"libcudart.so.{major}")
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def has_runtime(major: int) -> bool:
    """Whether artifacts built with this CUDA major version can be loaded."""
    try:
        library = _runtime(major)
    except OSError:
        return False
    found = ctypes.c_int()
    if status := library.cudaRuntimeGetVersion(ctypes.byref(found)):
        raise LaunchError(f"the CUDA {major} runtime cannot tell its version: {_spelled(library, status)}")
    return found.value >= OLDEST_DRIVER[major]


def take_error(major: int, status: int) -> str:
    """The words for a failed launch's code. Also clears it, or torch would blame its own next launch."""
    _runtime(major).cudaGetLastError()
    return _spelled(_runtime(major), status)


def _spelled(runtime: ctypes.CDLL, status: int) -> str:
    return f"{runtime.cudaGetErrorName(status).decode()} ({runtime.cudaGetErrorString(status).decode()})"
