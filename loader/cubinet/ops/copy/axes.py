"""Reduces a copy to as few axes as describe it. Strides are in bytes."""

from collections.abc import Sequence
from math import prod

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import RUN_RANK, Axis
from cubinet.format.view import View

UNIT = Axis(1, 1, 0, 0)


def merged_axes(source: View, target: View) -> list[Axis]:
    """Ordered by the destination's strides, smallest first, with neighbours merged where both sides allow."""
    sizes, is_empty = (ITEMSIZE[source.dtype], ITEMSIZE[target.dtype]), 0 in source.shape
    axes = [
        Axis(extent, extent, 0, stride * sizes[1])
        if is_empty
        else Axis(extent, own, own_stride * sizes[0], stride * sizes[1])
        for extent, own, own_stride, stride in zip(
            target.shape, source.shape, source.strides, target.strides, strict=True
        )
        if extent > 1
    ]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.target_stride):
        if merged and _continues(inner := merged[-1], axis):
            merged[-1] = inner._replace(
                extent=inner.extent * axis.extent, source_extent=inner.extent * axis.source_extent
            )
        else:
            merged.append(axis)
    merged = merged or [Axis(1, 1, *sizes)]
    return [merged[0]._replace(source_extent=0), *merged[1:]] if is_empty else merged


def _continues(inner: Axis, outer: Axis) -> bool:
    return (
        inner.source_extent == inner.extent
        and outer.target_stride == inner.target_stride * inner.extent
        and (outer.source_extent == 1 or outer.source_stride == inner.source_stride * inner.extent)
    )


def runs(axes: Sequence[Axis]) -> tuple[list[Axis], list[Axis], list[Axis]] | None:
    """The axes that run through the source, those that run through the destination, and the rest.

    None if both sides move fastest along the same axis, so that there is nothing to transpose.
    """
    fastest = min((axis for axis in axes if axis.source_stride), key=lambda axis: axis.source_stride, default=axes[0])
    if fastest is axes[0]:
        return None
    x, y, rest = [fastest], [axes[0]], [axis for axis in axes[1:] if axis is not fastest]
    growing = [(x, "source_stride"), (y, "target_stride")]
    while growing:
        # The shorter run has more to gain from an axis that would extend either.
        run, side = shorter = min(growing, key=lambda pair: size(pair[0]))
        reach = getattr(run[0], side) * size(run)
        follower = next((axis for axis in rest if getattr(axis, side) == reach), None)
        if follower and len(run) < RUN_RANK and size(run) < 1024 and not is_padded([*run, follower]):
            run.append(follower)
            rest.remove(follower)
        else:
            growing.remove(shorter)
    return x, y, rest


def size(axes: Sequence[Axis]) -> int:
    return prod([axis.extent for axis in axes])


def is_padded(axes: Sequence[Axis]) -> bool:
    return any(axis.source_extent != axis.extent for axis in axes)


def encoded(axes: Sequence[Axis], most: int) -> list[int]:
    """As an entry takes them: a count, then `most` axes."""
    return [len(axes), *(value for axis in (*axes, *[UNIT] * (most - len(axes))) for value in axis)]
