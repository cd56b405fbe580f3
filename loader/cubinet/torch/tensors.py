"""Reads what a problem needs from torch tensors, be they real, meta or fake."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import ITEMSIZE, dtype_name
from cubinet.format.view import View
from cubinet.selection.problem import Problem

_dtype_name = cache(dtype_name)


@cache
def _holds_data(kind: type) -> bool:
    """False for fake tensors and for wrappers such as DTensor, whose addresses mean nothing."""
    import torch

    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def views_of(tensors: Sequence[Any], names: Sequence[str]) -> list[View | None]:
    return [None if tensor is None else _view(tensor, name) for tensor, name in zip(tensors, names, strict=True)]


def _view(tensor: Any, name: str) -> View:
    if isinstance(tensor, View):
        return tensor
    if not hasattr(tensor, "storage_offset"):
        raise ArgumentError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if (dtype := _dtype_name(tensor.dtype)) not in ITEMSIZE:
        raise ArgumentError(f"{name} is {dtype}, which is not supported; the dtypes are {', '.join(ITEMSIZE)}")
    if tensor.is_nested:
        raise ArgumentError(f"{name} must be a plain strided tensor, not a nested one")
    try:
        address = tensor.data_ptr() if _holds_data(tensor.__class__) else 0
        if address % ITEMSIZE[dtype]:
            raise ArgumentError(f"{name}'s address is not a multiple of its {ITEMSIZE[dtype]}-byte elements")
        return View.of(tensor.shape, tensor.stride(), dtype, address or tensor.storage_offset() * ITEMSIZE[dtype])
    except RuntimeError as error:
        raise ArgumentError(f"{name} must be a plain strided tensor: {error}") from error


def gpu_of(tensors: Sequence[Any], problem: Problem, *, real: bool) -> int | None:
    """The one GPU that the tensors are on. With `real`, they must be fit to launch on; without, None is "any"."""
    index = first = None
    for name, tensor in zip(problem.names, tensors, strict=False):
        if tensor is None or (not real and not getattr(tensor, "is_cuda", False)):
            continue
        if real and (refusal := gpu_refusal(name, tensor)):
            raise ArgumentError(refusal)
        if first is None:
            index, first = tensor.get_device(), name
        elif tensor.get_device() != index:
            raise ArgumentError(f"{name} is on {tensor.device}, and {first} is on cuda:{index}")
    return index


def gpu_refusal(name: str, tensor: Any) -> str | None:
    """Why a kernel cannot be given this tensor, if so."""
    if not tensor.is_cuda:
        return f"{name} is on {tensor.device}, and must be on a CUDA device"
    if not (_holds_data(tensor.__class__) and _has_memory(tensor)):
        return f"{name} is a {type(tensor).__name__} with no memory of its own"
    return f"{name} is lazily negated; pass {name}.resolve_neg()" if tensor.is_neg() else None


def _has_memory(tensor: Any) -> bool:
    """A storage can be freed under its tensors, whose addresses are then bare offsets."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size() or tensor.numel() == 0
