"""Reduces a copy to as few axes as describe it. Strides are in bytes."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import RUN_RANK, Axis
from cubinet.format.view import View

UNIT = Axis(extent=1, source_extent=1, source_stride=0, target_stride=0)
_LONG_RUN = 1024  # elements; it fills its tiles, and a further axis would only cost a division
_SOURCE_STRIDE = attrgetter("source_stride")
_TARGET_STRIDE = attrgetter("target_stride")


class Runs(NamedTuple):
    """The axes of a transpose, fastest first."""

    x: list[Axis]  # together they run through the source
    y: list[Axis]  # and these through the destination
    outer: list[Axis]


class _GrowingRun(NamedTuple):
    axes: list[Axis]
    stride: Callable[[Axis], int]  # on the side that it runs through


def merged_axes(source: View, target: View) -> list[Axis]:
    """Ordered by the destination's strides, smallest first, with neighbours merged where both sides allow."""
    source_size, target_size = ITEMSIZE[source.dtype], ITEMSIZE[target.dtype]
    is_all_padding = 0 in source.shape
    # An empty source should keep no axes apart, so it stands in as one element that is broadcast.
    source_shape = target.shape if is_all_padding else source.shape
    source_step = 0 if is_all_padding else source_size
    axes = [
        Axis(extent, source_extent, source_stride * source_step, target_stride * target_size)
        for extent, source_extent, source_stride, target_stride in zip(
            target.shape, source_shape, source.strides, target.strides, strict=True
        )
        if extent > 1
    ]
    axes.sort(key=_TARGET_STRIDE)

    merged = axes[:1] or [Axis(1, 1, source_size, target_size)]
    for axis in axes[1:]:
        inner = merged[-1]
        if _continues(inner, axis):
            extent, source_extent = inner.extent * axis.extent, inner.extent * axis.source_extent
            merged[-1] = Axis(extent, source_extent, inner.source_stride, inner.target_stride)
        else:
            merged.append(axis)
    if is_all_padding:
        merged[0] = merged[0]._replace(source_extent=0)
    return merged


def _continues(inner: Axis, outer: Axis) -> bool:
    """Whether `outer` takes up on both sides where `inner` ends, with no padding between."""
    return (
        inner.source_extent == inner.extent
        and outer.target_stride == inner.target_stride * inner.extent
        and (outer.source_extent == 1 or outer.source_stride == inner.source_stride * inner.extent)
    )


def runs(axes: Sequence[Axis]) -> Runs | None:
    """None if both sides move fastest along the same axis, so that there is nothing to transpose."""
    target_fastest = axes[0]
    not_broadcast = [axis for axis in axes if axis.source_stride]
    source_fastest = min(not_broadcast, key=_SOURCE_STRIDE, default=target_fastest)
    if source_fastest is target_fastest:
        return None

    x, y = [source_fastest], [target_fastest]
    outer = [axis for axis in axes[1:] if axis is not source_fastest]
    growing = [_GrowingRun(x, _SOURCE_STRIDE), _GrowingRun(y, _TARGET_STRIDE)] if outer else []
    while growing:
        # The shorter run has more to gain from an axis that would extend either.
        shorter = min(growing, key=lambda run: size(run.axes))
        if follower := _follower(shorter, outer):
            shorter.axes.append(follower)
            outer.remove(follower)
        else:
            growing.remove(shorter)
    return Runs(x, y, outer)


def _follower(run: _GrowingRun, candidates: Sequence[Axis]) -> Axis | None:
    """The axis that takes up where the run ends, if the run may have it."""
    length = size(run.axes)
    if len(run.axes) >= RUN_RANK or length >= _LONG_RUN:
        return None
    end = run.stride(run.axes[0]) * length
    for axis in candidates:
        if run.stride(axis) == end:
            return None if is_padded([*run.axes, axis]) else axis
    return None


def size(axes: Sequence[Axis]) -> int:
    """Elements of the destination."""
    elements = 1
    for axis in axes:
        elements *= axis.extent
    return elements


def is_padded(axes: Sequence[Axis]) -> bool:
    return any(axis.source_extent != axis.extent for axis in axes)


def encoded(axes: Sequence[Axis], most: int) -> list[int]:
    """As an entry takes them: a count, then `most` axes."""
    integers = [len(axes)]
    for axis in axes:
        integers += axis
    return integers + [*UNIT] * (most - len(axes))
