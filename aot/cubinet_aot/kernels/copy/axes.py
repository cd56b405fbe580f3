"""Turns a flat index into offsets in the source and the destination."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.schema import Axis
from cubinet_aot.kernels.common.division import Divisor

# An Int32 index is divided by multiplication; an Int64 one may be of any size.
Index: TypeAlias = Int32 | Int64
_SOURCE, _TARGET = 0, 1  # the rows of a tensor of offsets


class Axes(NamedTuple):
    """The first `rank` of `axes` are in use, innermost first. Strides are in bytes."""

    rank: Int32
    axes: tuple[Axis, ...]
    divisors: tuple[Divisor, ...]
    size: Int64

    @staticmethod
    def decode(integers: Sequence[Int64]) -> "Axes":
        """On the host, from a slot of the entry: a rank, then the fields of each axis."""
        rank, *fields = integers
        length = len(Axis._fields)
        axes = tuple(Axis(*fields[first : first + length]) for first in range(0, len(fields), length))
        rank = Int32(rank)
        size = Int64(1)
        for axis in axes:
            size *= axis.extent
        return Axes(rank, axes, tuple(Divisor.of(axis.extent) for axis in axes), size)


class Spot(NamedTuple):
    """`present` is 0 where the source ends before the destination does."""

    source: Int64
    target: Int64
    present: Int32


def locate(axes: Axes, indices: Sequence[Index]) -> list[Spot]:
    """Several at once, so that they share the branches on the rank."""
    count = len(indices)
    offsets, present = cute.make_rmem_tensor((2, count), Int64), cute.make_rmem_tensor(count, Int32)
    offsets.fill(0)
    present.fill(1)
    _walk(axes, 0, tuple(indices), offsets, present)
    return [Spot(offsets[_SOURCE, i], offsets[_TARGET, i], present[i]) for i in range(count)]


def split(index: Index, extent: Int64, divisor: Divisor) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    if isinstance(index, Int32):
        return divisor.divmod(index)
    quotient = Int64(cutlass.Uint64(index) // cutlass.Uint64(extent))
    return quotient, index - quotient * extent


def _advance(axis: Axis, positions: Sequence[Index], offsets: cute.Tensor, present: cute.Tensor) -> None:
    for i, position in enumerate(positions):
        wide = Int64(cutlass.Uint32(position)) if isinstance(position, Int32) else position
        offsets[_SOURCE, i] += wide * axis.source_stride
        offsets[_TARGET, i] += wide * axis.target_stride
        present[i] &= Int32(position < type(position)(axis.source_extent))


@cute.jit
def _walk(
    axes: Axes, depth: cutlass.Constexpr[int], indices: Sequence[Index], offsets: cute.Tensor, present: cute.Tensor
) -> None:
    """Add the part of each offset that lies along the axes from `depth` on. The last needs no division."""
    axis = axes.axes[depth]
    if cutlass.const_expr(depth + 1 == len(axes.axes)):
        _advance(axis, indices, offsets, present)
    elif axes.rank <= depth + 1:
        _advance(axis, indices, offsets, present)
    else:
        parts = [split(index, axis.extent, axes.divisors[depth]) for index in indices]
        _advance(axis, [position for _, position in parts], offsets, present)
        _walk(axes, depth + 1, tuple([rest for rest, _ in parts]), offsets, present)
