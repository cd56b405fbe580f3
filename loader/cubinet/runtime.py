"""Binds a choice to a GPU, leaving to each launch only the checks that depend on addresses."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import gcd
from operator import itemgetter
from typing import Any

import torch
from cuda.bindings import driver
from torch._C._dynamo.guards import TensorGuards
from torch._C._dynamo.guards import _empty_strided_cuda as _empty  # type: ignore[attr-defined]

from cubinet import ffi
from cubinet.bundle import Catalog
from cubinet.device import OLDEST_DRIVER, Device
from cubinet.errors import ArgumentError
from cubinet.ffi import entry as entry
from cubinet.problems.base import Choice, Problem, Repack
from cubinet.problems.overlap import overlaps
from cubinet.problems.view import View

_ACHIEVABLE = 0.92  # of the memory's rated bandwidth
# An empty tensor, or one whose storage was freed, has only its offset for an address.
_LOWEST_ADDRESS = 2**32
_address, _torch_device = torch.Tensor.data_ptr, cache(partial(torch.device, "cuda"))
Copy = Callable[[torch.Tensor, torch.Tensor], None]


class _Thread(threading.local):
    """Set up once in each thread that launches."""

    def __init__(self) -> None:
        # A new thread has no CUDA context, and an entry that describes a tensor without one aborts.
        if not int(driver.cuCtxGetCurrent()[1] or 0):
            torch.cuda.set_device(torch.cuda.current_device())
        self.current_stream = torch._C._cuda_getCurrentRawStream


_this_thread = cache(_Thread)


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
        driver=driver.cuDriverGetVersion()[1],
        runtimes=tuple(filter(_has_runtime, sorted(OLDEST_DRIVER, key=lambda major: major != torch_major))),
    )


def _check_apart(problem: Problem, written: int, other: int, distance: int) -> None:
    first, second = problem.views[written], problem.views[other]
    assert first is not None and second is not None
    may_be_out = written == 0 and other in problem.may_be_out and distance == 0 and first.dtype == second.dtype
    if may_be_out and second.broadcast(first.shape, problem.names[other]) == first.strides:
        return
    if overlaps(first, second, distance):
        raise ArgumentError(f"{problem.names[written]} overlaps {problem.names[other]}")


def _repacked(tensor: torch.Tensor, how: Repack, copy: Copy) -> torch.Tensor:
    target = tensor.new_empty_strided(how.shape, how.strides)
    if how.source_strides is None:
        target.view(torch.uint8).zero_()
    else:
        copy(tensor.as_strided(how.shape, how.source_strides), target)
    return target


def _low_bits(addresses: Sequence[int]) -> list[int]:
    return [address & 15 | (address < _LOWEST_ADDRESS) << 4 for address in addresses]


def bind(
    problem: Problem, choice: Choice | None, given: Sequence[Any], gpu: int, catalog: Catalog, copy: Copy
) -> Callable[[Sequence[Any], Sequence[Any]], torch.Tensor | None]:
    """A function that launches `choice` for tensors like `given`, and returns None for any others.

    With no choice it launches nothing.
    """
    views, result = problem.views, problem.views[0]
    assert result is not None
    present = [i for i, tensor in enumerate(given) if tensor is not None]
    take = itemgetter(*present) if len(present) > 1 else itemgetter(slice(1, 2))
    # Compares type, dispatch keys, dtype, device, requires_grad, shape and strides in one call.
    is_alike = TensorGuards(*take(given), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    low_bits = _low_bits([*map(_address, take(given))])
    is_aligned = not any(low_bits)
    tracked = next((problem.names[i] for i in present if given[i].requires_grad), None)

    # Addresses are those of the tensors that are present, then of a new `out`, a null, and the workspace.
    slots = {position: slot for slot, position in enumerate(present if present[0] == 0 else [*present, 0])}
    written = [i for i in problem.written if i in present]
    spans = {i: views[i].span for i in present} if written else {}  # type: ignore[union-attr]
    neighbours = [(slots[i], slots[j], -spans[j], spans[i]) for i in written for j in present if j != i]
    device, shape, strides = _torch_device(gpu), result.shape, View.dense_strides(result.shape)
    dtype = getattr(torch, result.dtype)
    if choice is None:
        run: Any = lambda *_: None  # noqa: E731
        pick: Any = itemgetter(0, 0)
        workspace, repacked = 0, {}
    else:
        tensors, integers, positions, workspace = choice.problem.arguments(choice)
        run = partial(
            entry(choice.artifact, catalog), *[ffi.descriptor(view, gpu) for view in tensors], ffi.integers(integers)
        )
        pick = itemgetter(*[len(slots) if i is None else slots[i] for i in positions], *[-1] * bool(workspace))
        repacked = choice.problem.repacked
    thread, unusual = _this_thread(), bool(workspace or repacked or problem.zeroed)

    def launch(tensors: Sequence[Any], scalars: Sequence[Any]) -> torch.Tensor | None:
        own = take(tensors)
        if not is_alike(*own):
            return None
        addresses = [*map(_address, own)]
        if is_aligned:
            if gcd(16, *addresses) < 16 or min(addresses) < _LOWEST_ADDRESS:
                return None
        elif _low_bits(addresses) != low_bits:
            return None
        if tracked and torch.is_grad_enabled():
            raise ArgumentError(
                f"{tracked} requires grad, and autograd cannot record this call; "
                "use torch.inference_mode() or torch.no_grad(), or detach it"
            )
        for first, second, low, high in neighbours:
            if low < addresses[second] - addresses[first] < high:
                _check_apart(problem, present[first], present[second], addresses[second] - addresses[first])
        if (out := tensors[0]) is None:
            out = (
                _empty(shape, strides, dtype)
                if torch._C._cuda_getDevice() == gpu
                else torch.empty(shape, dtype=dtype, device=device)
            )
            addresses.append(_address(out))
        addresses.append(0)
        if unusual:
            # Torch's allocator hands these out again only to later work on this stream.
            scratch = [_repacked(tensors[i], how, copy) for i, how in repacked.items()]
            for i, temporary in zip(repacked, scratch, strict=True):
                addresses[slots[i]] = temporary.data_ptr()
            if workspace:
                scratch.append(torch.empty(workspace, dtype=torch.uint8, device=device))
                addresses.append(scratch[-1].data_ptr())
            for i in problem.zeroed:
                (tensors[i] if i else out).zero_()
        run(thread.current_stream(gpu), *pick(addresses), *scalars)
        return out

    return launch
