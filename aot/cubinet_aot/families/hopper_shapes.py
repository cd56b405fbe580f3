"""The tiles that the Hopper GEMM is built with unless a manifest names its own. They were chosen by measurement."""

from typing import NamedTuple

from cubinet.format.dtypes import FLOAT8, ITEMSIZE
from cubinet_aot.families.gemm import is_gated
from cubinet_aot.families.request import GemmRequest


class Shape(NamedTuple):
    """`lines` is the tile's K in units of 128 bytes, and `budget` the KiB of shared memory that it may take."""

    m: int
    n: int
    schedule: str = "cooperative"
    cluster: tuple[int, ...] = (2, 2, 1)
    lines: int = 1
    budget: int = 227


def narrow(m: int, n: int = 64, lines: int = 2, budget: int = 112) -> Shape:
    """Swapped, for few rows. Within half the shared memory, the next kernel can start beside it."""
    return Shape(m, n, cluster=(1, 1, 8), lines=lines, budget=budget)


def _splitting(m: int, n: int, lines: int = 1, budget: int = 227) -> Shape:
    return Shape(m, n, cluster=(2, 2, 4), lines=lines, budget=budget)


_DECODE = [narrow(8), narrow(16), narrow(32)]
_MIDDLE = [_splitting(64, 64, 1, 112), *(_splitting(64, n, 2) for n in (32, 48, 64, 96)), _splitting(64, 128)]
_MIDDLE += [_splitting(128, n) for n in (64, 96, 128, 160, 192)]
_PREFILL = [Shape(128, 224), Shape(128, 256), Shape(256, 160)]
_PREFILL += [Shape(128, n, "pingpong") for n in (96, 128, 160, 192)]
# Swapped, for an M that multiples of 128 would round up by much.
_UNEVEN = [_splitting(96, 64), *(_splitting(m, 128) for m in (80, 96, 112, 144, 160, 176, 208))]
# Float32 at full precision is always swapped, and multiplies too slowly to gain from shared loads.
_FLOAT32 = [*_DECODE, narrow(48, 128, 1, 227), narrow(64, 128, 1, 227)]
_TF32 = [*_DECODE, _splitting(64, 64, 2), _splitting(64, 128), _splitting(128, 128)]
_TF32 += [Shape(128, 256), Shape(128, 128, "pingpong")]


def default_shapes(request: GemmRequest) -> list[Shape]:
    if not request.uses_tensor_cores:
        return _FLOAT32
    if request.precision == "tf32":
        return _TF32
    if request.grouped:
        decode = [shape._replace(cluster=(1, 1, 1)) for shape in _DECODE]
        largest = Shape(256, 128) if request.scaling == "block" else Shape(128, 256)
        return [*decode, Shape(64, 64, lines=2), Shape(64, 128), Shape(128, 128), Shape(128, 192), largest]
    if request.dtype in FLOAT8 and request.precision == "full":
        # A second set of accumulators leaves no room for the largest tiles.
        return [*_DECODE, *_MIDDLE, Shape(256, 128)]
    return [*_DECODE, *_MIDDLE, *_PREFILL, *_UNEVEN * (ITEMSIZE[request.dtype] == 2 and not is_gated(request))]
