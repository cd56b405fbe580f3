"""Reads a packed weight back, by the very arithmetic that the kernels widen it with."""

import torch
from torch import Tensor

from cubinet.format.weights.base import Pairs
from cubinet.format.weights.layout import PANEL_HEADER, PANEL_ROWS, Layout
from cubinet.ops.packed import Form
from cubinet.torch.packing import LANES, SLABS, STEPS, VECTOR_WORDS, runs


class _TensorPairs(Pairs):
    def __init__(self, dtype: str, device: torch.device) -> None:
        super().__init__(dtype)
        self._device = device

    def floats(self, word: Tensor | int) -> Tensor:
        """With one more axis, for the two halves."""
        if isinstance(word, int):  # filled in, since a CUDA graph cannot capture a copy from the host
            word = torch.full((), word, dtype=torch.int32, device=self._device)
        return word.contiguous()[..., None].view(getattr(torch, self.dtype)).float()

    def fma(self, x: Tensor, y: Tensor | int, addend: Tensor | int) -> Tensor:
        results = self.floats(x) * self.floats(y) + self.floats(addend)
        return results.to(getattr(torch, self.dtype)).view(torch.int32)[..., 0]

    def merge(self, word: Tensor, mask: int, bits: Tensor | int) -> Tensor:
        return word & mask | bits

    def at_least_zero(self, number: Tensor) -> Tensor:
        return number.clamp(min=0)


def unpack(data: Tensor, form: Form, widened_to: str = "bfloat16", dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights in `dtype`, as a kernel sees them whose activations are `widened_to`."""
    weights = torch.empty(form.shape, dtype=dtype, device=data.device)
    layout, pairs = Layout(form.packing), _TensorPairs(widened_to, data.device)
    for run in runs(form, data.device):
        values, scales = _read(data[run.expert][run.panels], layout, pairs)
        scaled = values.unflatten(1, (scales.shape[1], -1)).to(dtype) * scales[..., None]
        weights[run.expert][run.rows] = scaled.flatten(1)[:, : form.shape[-1]].to(dtype)
    return weights


def _read(panels: Tensor, layout: Layout, pairs: _TensorPairs) -> tuple[Tensor, Tensor]:
    """The widened codes by row and K, and the scales by row and group."""
    slabs = panels[:, PANEL_HEADER:].unflatten(1, (-1, SLABS, layout.slab_bytes))
    places = slabs.shape[:3]  # panel, cell and slab
    vectors = slabs[..., : layout.scales_offset].contiguous().view(torch.int32).view(*places, -1, LANES, VECTOR_WORDS)
    # By row and lane within it, then by group and step within it.
    words = vectors.transpose(3, 4).reshape(*places, 8, 4, layout.groups, STEPS // layout.groups, -1).unbind(-1)
    prepared: list[Tensor | None] = [None, None]
    if layout.format.has_tags:
        tags = slabs[..., layout.tags_offset :].int().view(*places, layout.groups, 8, 2).transpose(3, 4)
        prepared = [layout.format.prepare(each[..., None, :, None], pairs) for each in tags.unbind(-1)]
    widened = pairs.floats(torch.stack(layout.format.widen(words, prepared, pairs)))
    by_block = widened.view(2, 2, *places, 8, 4, STEPS, 2)  # which eight of K, and which eight rows
    values = by_block.permute(2, 4, 1, 5, 3, 7, 0, 6, 8).reshape(len(panels) * PANEL_ROWS, -1)

    if layout.scales_groups:
        stored = slabs[..., layout.scales_offset : layout.tags_offset]
    else:
        stored = panels[:, :PANEL_HEADER].unflatten(1, (1, SLABS, -1))
    scales = stored.contiguous().view(torch.float32).unflatten(3, (-1, 8, 2))
    return values, scales.permute(0, 2, 5, 4, 1, 3).reshape(len(values), -1)
