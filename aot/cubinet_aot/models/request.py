"""What `init` is asked for."""

from enum import StrEnum
from typing import NamedTuple


class Layers(StrEnum):
    fused = "fused"
    separate = "separate"
    both = "both"


class Request(NamedTuple):
    tp: int
    targets: list[str]
    dtype: str | None
    layers: Layers
    max_m: int
