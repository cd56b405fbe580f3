"""Binds a choice to a GPU, leaving to each launch only the checks that depend on addresses."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from cuda.bindings import driver

from cubinet import ffi
from cubinet.bundle import Catalog
from cubinet.device import OLDEST_DRIVER, Device
from cubinet.errors import ArgumentError
from cubinet.ffi import entry as entry
from cubinet.problems.base import Choice, Problem, Repack
from cubinet.problems.overlap import overlaps
from cubinet.problems.view import View

_ACHIEVABLE = 0.92  # of the memory's rated bandwidth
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


def bind(
    problem: Problem, choice: Choice | None, given: Sequence[Any], gpu: int, catalog: Catalog, copy: Copy
) -> Callable[[Sequence[Any], list[int], Sequence[Any]], torch.Tensor]:
    """The function that launches `choice` for any tensors like `given`. With no choice it launches nothing."""
    views, result = problem.views, problem.views[0]
    assert result is not None
    device = torch.device("cuda", gpu)
    dense = View.dense_strides(result.shape)
    allocate = partial(torch.empty_strided, result.shape, dense, dtype=getattr(torch, result.dtype), device=device)
    tracked = next(
        (name for name, t in zip(problem.names, given, strict=False) if t is not None and t.requires_grad), None
    )
    spans = {i: view.span for i, view in enumerate(views) if view and given[i] is not None}
    neighbours = [
        (written, other, -span, spans[written])
        for written in problem.written
        if written in spans
        for other, span in spans.items()
        if other != written
    ]
    if choice is None:
        run: Any = lambda *_: None  # noqa: E731
        pick: Any = itemgetter(0, 0)
        workspace, repacked = 0, {}
    else:
        tensors, integers, positions, workspace = choice.problem.arguments(choice)
        descriptors = [ffi.descriptor(view, gpu) for view in tensors]
        run = partial(entry(choice.artifact, catalog), *descriptors, ffi.integers(integers))
        # A null pointer, then the workspace, follow the call's own addresses.
        pick = itemgetter(*[len(given) if i is None else i for i in positions], *[-1] * bool(workspace))
        repacked = choice.problem.repacked
    thread, unusual = _this_thread(), bool(workspace or repacked or problem.zeroed)

    def launch(tensors: Sequence[Any], addresses: list[int], scalars: Sequence[Any]) -> torch.Tensor:
        if tracked and torch.is_grad_enabled():
            raise ArgumentError(
                f"{tracked} requires grad, and autograd cannot record this call; "
                "use torch.inference_mode() or torch.no_grad(), or detach it"
            )
        for written, other, low, high in neighbours:
            if low < addresses[other] - addresses[written] < high:
                _check_apart(problem, written, other, addresses[other] - addresses[written])
        if (out := tensors[0]) is None:
            out = allocate()
            addresses[0] = out.data_ptr()
        addresses.append(0)
        if unusual:
            # Torch's allocator hands these out again only to later work on this stream.
            scratch = [_repacked(tensors[i], how, copy) for i, how in repacked.items()]
            for i, temporary in zip(repacked, scratch, strict=True):
                addresses[i] = temporary.data_ptr()
            if workspace:
                scratch.append(torch.empty(workspace, dtype=torch.uint8, device=device))
                addresses.append(scratch[-1].data_ptr())
            for i in problem.zeroed:
                (tensors[i] if i else out).zero_()
        run(thread.current_stream(gpu), *pick(addresses), *scalars)
        return out

    return launch
