"""The variants of the copy families."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from cubinet.format.dtypes import FLOAT8, FLOATS, ITEMSIZE, copied_as
from cubinet.format.schema import Design, Operand, Variant
from cubinet_aot.families.request import CopyRequest, require
from cubinet_aot.families.units import KIB, LINE, VECTOR, elements_in

_WARPS = 8
_THREADS = 32 * _WARPS
_MOST_SHARED_MEMORY = 96 * KIB


class _Tiles(NamedTuple):
    """A transpose's, each as (Y, X): for tensors that can move whole vectors, and for any."""

    aligned: list[tuple[int, ...]]
    loose: list[tuple[int, ...]]


# By the destination's element size.
_TILES = {
    1: _Tiles([(128, 256), (64, 32)], [(64, 64), (32, 32)]),
    2: _Tiles([(128, 128), (32, 32)], [(64, 64), (16, 16)]),
    4: _Tiles([(64, 64), (32, 32)], [(64, 32), (16, 16)]),
    8: _Tiles([(32, 32)], [(32, 32)]),
}
_SHEARED_TILES = {1: [(128, 128), (256, 128)], 2: [(64, 64)], 4: [(64, 32)], 8: [(32, 16)]}


def _dtypes(request: CopyRequest) -> tuple[str, str]:
    source, target = request.dtype, request.out_dtype or request.dtype
    require(
        source == target or (source in FLOATS and target in (*FLOATS, *FLOAT8)),
        f"casts only from {', '.join(FLOATS)} to those and to {', '.join(FLOAT8)}",
    )
    require(
        source == target or target not in FLOAT8 or request.arch not in ("sm_80", "sm_86"),
        "casts to float8 from sm_89 on",
    )
    return copied_as(source, target)


def _variant(
    request: CopyRequest, family: str, design: Design, source: Operand | None, target: Operand | None
) -> Variant:
    """An operand of None is one that may have any strides and any address."""
    any_source, any_target = (Operand(dtype, "any", ITEMSIZE[dtype]) for dtype in _dtypes(request))
    operands = {"src": source or any_source, "out": target or any_target}
    return Variant(op="copy", family=family, arch=request.arch, operands=operands, design=design)


def _vector(request: CopyRequest) -> int:
    """The elements that both sides can move in one access."""
    return min(elements_in(dtype, VECTOR) for dtype in _dtypes(request))


def rows(request: CopyRequest) -> Iterator[Variant]:
    """Each thread moves two vectors, or four single elements."""
    _, target = _dtypes(request)
    by_vectors = Design((2 * _THREADS * _vector(request),), "rows", _WARPS)
    yield _variant(request, "rows", by_vectors, None, Operand(target, "row", ITEMSIZE[target]))
    yield _variant(request, "rows", Design((4 * _THREADS,), "elements", _WARPS), None, None)


def _transposed_tiles(request: CopyRequest) -> _Tiles:
    source, target = _dtypes(request)
    size = ITEMSIZE[target]
    if not request.tile:
        return _TILES[size] if source == target else _Tiles([(128, 128) if size < 4 else (64, 64)], [(64, 32)])
    require(
        all(side in (16, 32, 64, 128, 256) for side in request.tile),
        "needs a tile's sides to be powers of two from 16 to 256",
    )
    y, x = request.tile
    widest_pitch = max(LINE, x * size) + 8  # with an element of padding
    require(y * widest_pitch <= _MOST_SHARED_MEMORY, "has too little shared memory for this tile")
    return _Tiles([request.tile], [request.tile])


def transposes(request: CopyRequest) -> Iterator[Variant]:
    source, target = _dtypes(request)
    vector, tiles = _vector(request), _transposed_tiles(request)
    reads = Operand(source, "row", vector * ITEMSIZE[source], (1, vector))
    writes = Operand(target, "column", VECTOR, (elements_in(target, VECTOR), 1))
    for y, x in tiles.aligned:
        # Every thread must have a vector to write, and a warp writes to four rows of the destination.
        vectors = y * x // elements_in(target, VECTOR)
        if warps := min(_WARPS, vectors // 32, x // 4):
            yield _variant(request, "transpose", Design((y, x), "transpose", warps), reads, writes)
    for tile in tiles.loose:
        yield _variant(request, "transpose", Design(tile, "transpose", _WARPS), None, None)


def shears(request: CopyRequest) -> Iterator[Variant]:
    source, target = _dtypes(request)
    vector, size, casts = _vector(request), ITEMSIZE[target], source != target
    reads = [Operand(source, "row", ITEMSIZE[source])]
    if size < 4 and not casts:
        # Narrow elements are bound by instructions, and an aligned source takes fewer.
        reads.append(Operand(source, "row", VECTOR, (1, vector)))
    tiles = _SHEARED_TILES[size][:1] if casts else _SHEARED_TILES[size]
    for (y, x), operand in product(tiles, reads):
        warps = _WARPS if y * x > 4 * _THREADS * vector else _WARPS // 2
        yield _variant(request, "shear", Design((y, x), "transpose", warps), operand, Operand(target, "column", size))


def channels(request: CopyRequest) -> Iterator[Variant]:
    """Each thread moves four vectors."""
    tile = (4 * _THREADS * _vector(request),)
    for direction in ("interleave", "deinterleave"):
        yield _variant(request, "channels", Design(tile, direction, _WARPS), None, None)
