"""Finds the layers of a model that are better left unpacked."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cubinet.format.schema import Packing
from cubinet.ops.packed import Form, Packed
from cubinet.runtime.kernels import Kernels
from cubinet.torch.packed_tensor import DTYPE, FORMAT
from cubinet.torch.weights import has_memory

# They hand their layers' weights to one fused operator, so each call would have to unpack them.
_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class _Span(NamedTuple):
    """The memory of a parameter or a buffer."""

    device: str
    start: int
    end: int
    name: str


def _spans(model: nn.Module) -> Iterator[_Span]:
    for prefix, module in model.named_modules():
        for name, tensor in chain(
            module.named_parameters(prefix, recurse=False, remove_duplicate=False),
            module.named_buffers(prefix, recurse=False),
        ):
            if has_memory(tensor) and tensor.numel():
                count = 1 + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))
                yield _Span(str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + count * tensor.itemsize, name)


def _ties(model: nn.Module) -> dict[str, str]:
    """For each tensor whose memory meets another's, that other's name."""
    ties, furthest = {}, None
    for span in sorted(_spans(model)):
        if furthest and span.device == furthest.device and span.start < furthest.end:
            ties[span.name], ties[furthest.name] = furthest.name, span.name
        if not furthest or (span.device, span.end) > (furthest.device, furthest.end):
            furthest = span
    return ties


def reasons_in(model: nn.Module) -> dict[str, str]:
    """By module name, those that lie in the rest of the model."""
    reasons = {}
    for name, module in model.named_modules():
        if isinstance(module, _READERS):
            for child, _ in module.named_children():
                reasons[f"{name}.{child}".lstrip(".")] = f"{type(module).__name__} reads its weight without calling it"
    for name, other in _ties(model).items():
        owner, _, attribute = name.rpartition(".")
        if attribute == "weight":
            reasons[owner] = f"its weight is tied to {other}, so packing would add a copy"
    return reasons


def reason_in(layer: Any, weight: Tensor, kernels: Kernels) -> str | None:
    """One that lies in the layer, or in the bundle. `weight` is its own, as (N, K)."""
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        return "its weight is not a parameter of its own"
    if weight.dtype != DTYPE:
        return f"its weight is {weight.dtype}, and {FORMAT} holds {DTYPE}"
    form = Form(Packing(FORMAT, None), tuple(weight.shape), gated=False)
    if form.stored.span >= weight.nbytes:
        return "its weight is so small that padding would make it larger"
    return reason_unserved(layer, form, weight.device, kernels)


def reason_unserved(layer: Any, form: Form, device: torch.device, kernels: Kernels) -> str | None:
    x = torch.empty(1, form.shape[-1], dtype=DTYPE, device=device)  # what serves one row of it serves any number
    call = "linear", x, Packed(form.stored, str(form)), layer.bias
    return None if kernels.find(*call) else kernels.explain(*call)
