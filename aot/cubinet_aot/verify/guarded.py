"""Tensors within a larger buffer of poison, so that a stray read shows in the result and a stray write in the guard."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand
from cubinet_aot.verify.tolerance import as_bits

_POISON = 0xFF  # NaN in every float type


class Guarded:
    """A tensor with no more alignment than `operand` asks for, and poison around each of its lines."""

    def __init__(self, shape: Sequence[int], operand: Operand, data: Tensor | None = None) -> None:
        *batch, rows, columns = shape
        size = ITEMSIZE[operand.dtype]
        lines, length = (columns, rows) if operand.layout == "column" else (rows, columns)
        gap = 2 if operand.layout == "any" else 1  # between a line's elements
        step = max(1, operand.alignment // size)
        # An odd number of steps, so that the lines have no more alignment than was asked for.
        pitch = (-(-length * gap // step) + 1 | 1) * step
        within_matrix = (1, pitch) if operand.layout == "column" else (pitch, gap)
        strides = ((lines + 1) * pitch, *within_matrix)[-len(shape) :]
        all_lines = math.prod(batch) * (lines + 1) + 2
        self._bytes = torch.full((all_lines * pitch * size,), _POISON, dtype=torch.uint8, device="cuda")
        self.tensor = self._bytes.view(getattr(torch, operand.dtype)).as_strided(shape, strides, pitch)
        if data is not None:
            as_bits(self.tensor).copy_(as_bits(data))

    def take(self) -> Tensor | None:
        """Its values, or None if something beside them was written. Poisons it again."""
        values = as_bits(self.tensor).clone().view(self.tensor.dtype)
        as_bits(self.tensor).fill_(-1)
        return values if bool((self._bytes == _POISON).all()) else None


class Exercise(NamedTuple):
    """A call that meets an artifact's constraints and no more. `guarded` has those of its outputs in poison."""

    op: str
    args: Sequence[object]
    kwargs: dict[str, object]
    guarded: dict[str, Guarded]


def rounded_up(extent: int, *multiples: int) -> int:
    """For multiples that are powers of two."""
    return -(-extent // max(multiples)) * max(multiples)
