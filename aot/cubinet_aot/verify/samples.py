"""Random tensors on the GPU."""

from collections.abc import Sequence

import torch

from cubinet.format.dtypes import FLOAT8, INT8, ITEMSIZE
from cubinet.format.view import View

_APART = 256  # elements between the starts of two copies, so that each is as aligned as the first


def random(shape: Sequence[int], dtype: str) -> torch.Tensor:
    if dtype in INT8:
        return torch.randint(0, 256, tuple(shape), dtype=torch.uint8, device="cuda").view(getattr(torch, dtype))
    if "float" not in dtype:
        # Wider integers may be indices, and zero is the one that is always in range.
        return torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device="cuda")
    drawn = torch.bfloat16 if dtype in FLOAT8 else getattr(torch, dtype)
    return torch.randn(tuple(shape), dtype=drawn, device="cuda").to(getattr(torch, dtype))


def like(view: View, copies: int = 1) -> list[torch.Tensor]:
    """Tensors with the view's shape and strides, each in memory of its own."""
    count = view.span // ITEMSIZE[view.dtype]
    memory = random((copies, -(-count // _APART) * _APART), view.dtype)
    # A view gives an axis of one element no stride, which some of torch's own operators refuse.
    strides = View.dense_strides(view.shape) if view == View.dense(view.shape, view.dtype) else view.strides
    return [each.as_strided(view.shape, strides) for each in memory]
