"""Random tensors on the GPU."""

from collections.abc import Sequence

import torch

from cubinet import PackedWeight, pack_weight
from cubinet.format.dtypes import FLOAT8, INT8, ITEMSIZE
from cubinet.format.view import View
from cubinet.format.weights.formats import FORMATS
from cubinet.ops.packed import Form

_APART = 256  # elements between the starts of two copies, so that each is as aligned as the first


def random(shape: Sequence[int], dtype: str) -> torch.Tensor:
    if dtype in INT8:
        return torch.randint(0, 256, tuple(shape), dtype=torch.uint8, device="cuda").view(getattr(torch, dtype))
    if "float" not in dtype:
        # Wider integers may be indices, and zero is the one that is always in range.
        return torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device="cuda")
    drawn = torch.bfloat16 if dtype in FLOAT8 else getattr(torch, dtype)
    return torch.randn(tuple(shape), dtype=drawn, device="cuda").to(getattr(torch, dtype))


def packed(form: Form, device: str = "cuda") -> PackedWeight:
    """With every code of its format, and scales that make a product with normal activations about 1."""
    format, (*rows, k) = FORMATS[form.packing.format], form.shape
    dtype = getattr(torch, format.values_dtype)
    if dtype.is_floating_point:
        values = torch.randn(form.shape, device=device, dtype=torch.bfloat16).to(dtype)
    else:
        count = (format.largest_code or 255) + 1
        values = torch.randint(0, count, form.shape, device=device, dtype=torch.uint8).view(dtype)
    if not format.scale_dtypes:
        return pack_weight(values * k**-0.5, format.name, gated=form.gated)
    groups = (*rows, -(-k // (form.packing.group_size or k)))
    size = k**-0.5 / values[..., :1, :].float().square().mean().sqrt().clamp(min=1)
    scales = ((torch.rand(groups, device=device) * 3 + 0.25) * size).to(getattr(torch, format.scale_dtypes[-1]))
    zeros = torch.randint(4, 13, groups, device=device) if format.takes_zeros else None
    group_size = form.packing.group_size
    return pack_weight(values, format.name, scales=scales, zeros=zeros, gated=form.gated, group_size=group_size)


def like(view: View, copies: int = 1) -> list[torch.Tensor]:
    """Tensors with the view's shape and strides, each in memory of its own."""
    count = view.span // ITEMSIZE[view.dtype]
    memory = random((copies, -(-count // _APART) * _APART), view.dtype)
    # A view gives an axis of one element no stride, which some of torch's own operators refuse.
    strides = View.dense_strides(view.shape) if view == View.dense(view.shape, view.dtype) else view.strides
    return [each.as_strided(view.shape, strides) for each in memory]
