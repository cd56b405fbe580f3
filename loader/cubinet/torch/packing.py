"""Writes the layout of `format/weights/layout.py` with torch's own operators, a few rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cubinet.errors import ArgumentError
from cubinet.format.schema import Packing
from cubinet.format.weights.base import PAIRS_PER_STEP, Encoded, Given
from cubinet.format.weights.layout import CELL_DEPTH, PANEL_HEADER, PANEL_ROWS, SLAB_ROWS, STEP_DEPTH, Layout
from cubinet.ops.packed import Form
from cubinet.torch.packed_arguments import checked, range_faults

SLABS, STEPS = PANEL_ROWS // SLAB_ROWS, CELL_DEPTH // STEP_DEPTH  # in a cell
LANES, VECTOR_WORDS = 32, 4
_WEIGHTS_AT_ONCE = 2**22  # their temporaries then take about 100 MB at most


class Run(NamedTuple):
    """Some panels of one matrix, and the rows that they hold. Padding repeats a row."""

    expert: tuple[int, ...]
    panels: slice
    rows: Tensor


def runs(form: Form, device: torch.device) -> Iterator[Run]:
    *experts, n, k = form.shape
    place = torch.arange(-(-n // PANEL_ROWS) * PANEL_ROWS, device=device)
    if form.gated:
        half = SLAB_ROWS // 2
        within_half = (place // SLAB_ROWS * half + place % half).clamp(max=n // 2 - 1)
        rows = within_half + place // half % 2 * (n // 2)
    else:
        rows = place.clamp(max=n - 1)
    padded_k = -(-k // CELL_DEPTH) * CELL_DEPTH
    by_panel, step = rows.view(-1, PANEL_ROWS), max(1, _WEIGHTS_AT_ONCE // (PANEL_ROWS * padded_k))
    for expert in [(each,) for each in range(*experts)] if experts else [()]:
        for first in range(0, len(by_panel), step):
            yield Run(expert, slice(first, first + step), by_panel[first : first + step].flatten())


@torch.no_grad()
def pack(
    values: Tensor,
    name: str,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    gated: bool = False,
    group_size: int | None = None,
) -> tuple[Tensor, Form]:
    format, group_size, given = checked(name, Given(values, scales, zeros), group_size, gated=gated)
    form = Form(Packing(name, group_size), tuple(values.shape), gated)
    data = torch.empty(form.stored.shape, dtype=torch.uint8, device=values.device)
    if values.is_meta:
        return data, form
    layout, faults = Layout(form.packing), dict[str, Tensor]()
    for run in runs(form, values.device):
        some = _some(given, run)
        for fault, is_found in range_faults(format, some).items():
            faults[fault] = faults.get(fault, False) | is_found
        _write(data[run.expert][run.panels], format.encode(some, torch), layout)
    for fault, is_found in faults.items():
        if is_found:
            raise ArgumentError(fault)
    return data, form


def _some(given: Given, run: Run) -> Given:
    values = _rows(given.values[run.expert], run.rows)
    scales = None if given.scales is None else _rows(given.scales[run.expert], run.rows).float()
    zeros = None if given.zeros is None else _rows(given.zeros[run.expert], run.rows)
    return Given(values, scales, zeros)


def _rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """By way of integers, since torch cannot index every dtype."""
    return matrix.detach().view(getattr(torch, f"int{8 * matrix.element_size()}"))[rows].view(matrix.dtype)


def _write(panels: Tensor, encoded: Encoded, layout: Layout) -> None:
    slabs = panels[:, PANEL_HEADER:].unflatten(1, (-1, SLABS, layout.slab_bytes))
    cells = slabs.shape[1]
    slabs[..., : layout.scales_offset] = _codes(encoded.codes, cells, layout)
    row_scales = torch.ones_like(encoded.scales[:, :1]) if layout.scales_groups else encoded.scales
    panels[:, :PANEL_HEADER] = _by_group(row_scales, cells=1, groups=1).flatten(1)
    if layout.scales_groups:
        slabs[..., layout.scales_offset : layout.tags_offset] = _by_group(encoded.scales, cells, layout.groups)
    if encoded.tags is not None:
        slabs[..., layout.tags_offset :] = _by_group(encoded.tags.to(torch.uint8), cells, layout.groups)


def _codes(codes: Tensor, cells: int, layout: Layout) -> Tensor:
    """As (panel, cell, slab, byte). Past K they are zero, as the activations that meet them are."""
    codes = pad(codes.to(torch.int16), (0, cells * CELL_DEPTH - codes.shape[1]))
    # A step's 16 × 16 weights are four blocks of 8 × 8. Each lane has one pair in each, and four lanes share a row.
    pairs = codes.contiguous().view(torch.int32).view(-1, SLABS, 2, 8, cells, STEPS, 2, 4)
    by_pair = pairs.permute(6, 2, 0, 4, 1, 3, 7, 5).reshape(PAIRS_PER_STEP, -1, cells, SLABS, LANES, STEPS)
    words = torch.stack(layout.format.store(by_pair.unbind()), -1)
    vectors = words.view(*words.shape[:4], -1, VECTOR_WORDS).transpose(3, 4)
    return vectors.flatten(3).view(torch.uint8)


def _by_group(values: Tensor, cells: int, groups: int) -> Tensor:
    """(row, group) as (panel, cell, slab, byte). The last group, which may be a whole row's, goes on to the end."""
    values = values[:, torch.arange(cells * groups, device=values.device).clamp(max=values.shape[1] - 1)]
    by_lane = values.reshape(-1, SLABS, 2, 8, cells, groups).permute(0, 4, 1, 5, 3, 2)
    return by_lane.flatten(3).contiguous().view(torch.uint8)
