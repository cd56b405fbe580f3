"""Asks torch and the driver about this machine's GPUs."""

import ctypes
import threading
from functools import cache

import torch

from cubinet.errors import ArgumentError
from cubinet.selection.device import OLDEST_DRIVER, Device

_ACHIEVABLE = 0.92  # of the memory's rated bandwidth


def _ask_driver(function: str) -> int:
    """By ctypes, because cuda-bindings takes tens of milliseconds to look up all of the driver's functions."""
    answer = ctypes.c_uint64()
    getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(answer))
    return answer.value


class _Thread(threading.local):
    """Set up once in each thread that launches."""

    def __init__(self) -> None:
        # A new thread has no CUDA context, and an entry that describes a tensor without one aborts.
        if not _ask_driver("cuCtxGetCurrent"):
            torch.cuda.set_device(torch.cuda.current_device())
        self.current_stream = torch._C._cuda_getCurrentRawStream


this_thread = cache(_Thread)


def _has_runtime(major: int) -> bool:
    version = ctypes.c_int()
    try:
        ctypes.CDLL(f"libcudart.so.{major}").cudaRuntimeGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value >= OLDEST_DRIVER[major]


def describe_gpu(index: int | None) -> Device:
    """None means the current one."""
    if index is None or not torch.cuda.is_initialized():
        if not torch.cuda.is_available():
            raise ArgumentError('there is no GPU here; to ask about one, name it, as in arch="sm_90"')
        index = torch.cuda.current_device() if index is None else index
    return _describe_gpu(index)


@cache
def _describe_gpu(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    torch_major = int(str(torch.version.cuda).partition(".")[0])
    return Device.typical(f"sm_{gpu.major}{gpu.minor}")._replace(
        name=gpu.name,
        multiprocessors=gpu.multi_processor_count,
        bandwidth=_ACHIEVABLE * gpu.memory_clock_rate * gpu.memory_bus_width / 4000,
        driver=_ask_driver("cuDriverGetVersion"),
        runtimes=tuple(filter(_has_runtime, sorted(OLDEST_DRIVER, key=lambda major: major != torch_major))),
    )
