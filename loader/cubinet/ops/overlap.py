"""Whether two strided views share a byte. Exact, except that a search too long counts as yes.

Either question comes down to whether a sum of stride × index, with each index in a range, can land in an interval.
That is a knapsack problem, but the strides of real tensors nest, which leaves few indices to try.
"""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.view import View

_STEPS = 20_000


class _Term(NamedTuple):
    """stride × index, for any index from 0 to `last`."""

    stride: int
    last: int


@lru_cache(maxsize=1024)
def overlaps(first: View, second: View, distance: int) -> bool:
    """`second` starts `distance` bytes after `first`."""
    if 0 in first.shape or 0 in second.shape:
        return False
    # Counting the second's indices back from its last element makes every term positive. The sum is then where that
    # element would have to start for the two that the indices name to start together.
    last_element = distance + second.span - ITEMSIZE[second.dtype]
    low = last_element - (ITEMSIZE[first.dtype] - 1)
    high = last_element + (ITEMSIZE[second.dtype] - 1)
    return _reaches(_byte_terms(first) + _byte_terms(second), low, high)


def overlaps_itself(view: View) -> bool:
    """Whether two different indices name the same element."""
    if 0 in view.shape:
        return False
    # Plain pairs, since every call with an `out` comes here and almost none needs a search.
    axes = sorted([(stride, extent - 1) for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1])
    reach = 0  # of the axes with smaller strides
    for position, (stride, last) in enumerate(axes):
        if stride == 0:
            return True
        if stride <= reach:
            # Can one or more steps along this axis be undone by steps, either way, along the smaller ones? Shifting
            # each range to start at zero moves the sum from 0 to `reach - stride`.
            either_way = [_Term(smaller, 2 * steps) for smaller, steps in axes[:position]]
            one_or_more = _Term(stride, last - 1)
            if _reaches([*either_way, one_or_more], reach - stride, reach - stride):
                return True
        reach += stride * last
    return False


def _byte_terms(view: View) -> list[_Term]:
    """One for each axis that moves."""
    size = ITEMSIZE[view.dtype]
    return [_Term(stride * size, extent - 1) for extent, stride in zip(view.shape, view.strides, strict=True) if stride]


def _reaches(terms: list[_Term], low: int, high: int) -> bool:
    """Whether the sum of the terms can lie in [low, high]."""
    last_by_stride: dict[int, int] = {}
    for stride, last in terms:
        last_by_stride[stride] = last_by_stride.get(stride, 0) + last
    strides = sorted(last_by_stride, reverse=True)
    steps_left = _STEPS

    def search(depth: int, low: int, high: int) -> bool:
        nonlocal steps_left
        steps_left -= 1
        if depth == len(strides):
            return low <= 0 <= high
        divisor = gcd(*strides[depth:])
        if high // divisor * divisor < low:  # every sum is a multiple of it, and the interval holds none
            return False
        stride = strides[depth]
        reach_of_rest = sum([smaller * last_by_stride[smaller] for smaller in strides[depth + 1 :]])
        # Only the indices that neither pass `high` nor leave the rest short of `low`.
        first = max(0, -((reach_of_rest - low) // stride))
        last = min(last_by_stride[stride], high // stride)
        for index in range(first, last + 1):
            if steps_left < 0 or search(depth + 1, low - stride * index, high - stride * index):
                return True
        return False

    return search(0, low, high)
