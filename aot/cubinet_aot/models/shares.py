"""How much of a checkpoint's weights a manifest serves, and what the rest are."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from math import prod
from typing import NamedTuple

from cubinet.format.dtypes import BITS
from cubinet.runtime.layers import share, size
from cubinet_aot.models.layer import Scheme, Weight


class Shares(NamedTuple):
    """In bytes, of the whole model. `left_out` is by part, the largest first."""

    served: int
    left_out: dict[str, int]

    @property
    def total(self) -> int:
        return self.served + sum(self.left_out.values())

    def lines(self) -> list[str]:
        lines = [f"serves {share(self.served, self.total)} of {size(self.total)} of weights"]
        return lines + [f"left out: {part}: {share(nbytes, self.total)}" for part, nbytes in self.left_out.items()]


def count(weights: Sequence[Weight], dtype: str, schemes: Mapping[str, Scheme], served: Container[str]) -> Shares:
    """`schemes` and `served` are by module. Scales are too small to count."""
    served_bytes = 0
    left_out: Counter[str] = Counter()
    for weight in weights:
        scheme = schemes.get(weight.module)
        is_quantized = scheme and len(weight.shape) > 1
        nbytes = prod(weight.shape) * (scheme.bits if scheme and is_quantized else BITS[dtype]) // 8
        if weight.module in served:
            served_bytes += nbytes
        else:
            left_out[f"{weight.kind} in {scheme.label}" if scheme else weight.kind] += nbytes
    return Shares(served_bytes, dict((+left_out).most_common()))
