"""Turns a flat index into offsets in the source and the destination."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from cubinet.format.schema import Axis
from cubinet_aot.kernels.common.entry import Divisor


class Axes(NamedTuple):
    """The first `rank` of `axes` are in use, innermost first. Strides are in bytes."""

    rank: Int32
    axes: tuple[Axis, ...]
    divisors: tuple[Divisor, ...]
    size: Int64

    @staticmethod
    def integers(most: int) -> int:
        return 1 + most * len(Axis._fields)

    @staticmethod
    def decode(integers: list[Int64], most: int) -> "Axes":
        """On the host: take a rank and `most` axes off the front of the list."""
        rank = Int32(integers.pop(0))
        axes = tuple(Axis(*(integers.pop(0) for _ in Axis._fields)) for _ in range(most))
        size = Int64(1)
        for axis in axes:
            size *= axis.extent
        return Axes(rank, axes, tuple(Divisor.of(axis.extent) for axis in axes), size)


class Spot(NamedTuple):
    """`present` is 0 where the source ends before the destination does."""

    source: Int64
    target: Int64
    present: Int32


def locate(axes: Axes, indices: Sequence[Any]) -> list[Spot]:
    """An Int32 index is divided by multiplication; an Int64 one may be of any size."""
    count = len(indices)
    offsets, present = cute.make_rmem_tensor((2, count), Int64), cute.make_rmem_tensor(count, Int32)
    offsets.fill(0)
    present.fill(1)
    _walk(axes, 0, tuple(indices), offsets, present)
    return [Spot(offsets[0, i], offsets[1, i], present[i]) for i in range(count)]


def split(index: Any, extent: Int64, divisor: Divisor) -> tuple[Any, Any]:
    if isinstance(index, Int32):
        return divisor.divmod(index)
    quotient = Int64(cutlass.Uint64(index) // cutlass.Uint64(extent))
    return quotient, index - quotient * extent


def _advance(axis: Axis, positions: Sequence[Any], offsets: cute.Tensor, present: cute.Tensor) -> None:
    for i, position in enumerate(positions):
        wide = Int64(cutlass.Uint32(position)) if isinstance(position, Int32) else position
        offsets[0, i] += wide * axis.source_stride
        offsets[1, i] += wide * axis.target_stride
        present[i] &= Int32(position < type(position)(axis.source_extent))


@cute.jit
def _walk(axes: Axes, depth: cutlass.Constexpr[int], indices: Any, offsets: cute.Tensor, present: cute.Tensor) -> None:
    axis = axes.axes[depth]
    if cutlass.const_expr(depth + 1 == len(axes.axes)):
        _advance(axis, indices, offsets, present)
    elif axes.rank <= depth + 1:
        _advance(axis, indices, offsets, present)
    else:
        parts = [split(index, axis.extent, axes.divisors[depth]) for index in indices]
        _advance(axis, [part[1] for part in parts], offsets, present)
        _walk(axes, depth + 1, tuple([part[0] for part in parts]), offsets, present)
