"""Whether two strided views share a byte. Exact, except that a search too long counts as yes."""

from functools import lru_cache
from math import gcd

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.view import View

_STEPS = 20_000


def _terms(view: View) -> list[tuple[int, int]]:
    """(stride in bytes, largest index) of each axis that moves."""
    size = ITEMSIZE[view.dtype]
    return [(stride * size, extent - 1) for extent, stride in zip(view.shape, view.strides, strict=True) if stride]


def _reaches(terms: list[tuple[int, int]], low: int, high: int) -> bool:
    """Whether some sum of stride × index, each index from 0 to its largest, lies in [low, high]."""
    merged: dict[int, int] = {}
    for stride, largest in terms:
        merged[stride] = merged.get(stride, 0) + largest
    terms, steps = sorted(merged.items(), reverse=True), _STEPS

    def search(depth: int, low: int, high: int) -> bool:
        nonlocal steps
        steps -= 1
        if depth == len(terms):
            return low <= 0 <= high
        common = gcd(*(stride for stride, _ in terms[depth:]))
        if high // common * common < low:
            return False
        stride, largest = terms[depth]
        rest = sum(stride * largest for stride, largest in terms[depth + 1 :])
        indices = range(max(0, -((rest - low) // stride)), min(largest, high // stride) + 1)
        return any(steps < 0 or search(depth + 1, low - stride * i, high - stride * i) for i in indices)

    return search(0, low, high)


@lru_cache(maxsize=1024)
def overlaps(first: View, second: View, distance: int) -> bool:
    """`second` starts `distance` bytes after `first`."""
    if 0 in first.shape or 0 in second.shape:
        return False
    # Counting the second's indices from its far end makes every term positive.
    return _reaches(
        _terms(first) + _terms(second),
        distance + second.span - ITEMSIZE[second.dtype] - ITEMSIZE[first.dtype] + 1,
        distance + second.span - 1,
    )


def overlaps_itself(view: View) -> bool:
    if 0 in view.shape:
        return False
    axes = sorted([(stride, extent - 1) for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1])
    reach = 0
    for i, (stride, largest) in enumerate(axes):
        if stride <= reach:
            # One or more steps along this axis must not be undone by steps, either way, along smaller ones.
            terms = [(smaller, 2 * most) for smaller, most in axes[:i]] + [(stride, largest - 1)]
            if stride == 0 or _reaches(terms, reach - stride, reach - stride):
                return True
        reach += stride * largest
    return False
