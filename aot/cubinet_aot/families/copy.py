"""The variants of the copy families."""

from collections.abc import Iterator
from itertools import product

from cubinet.format.dtypes import FLOAT8, FLOATS, ITEMSIZE, copied_as
from cubinet.format.schema import Design, Operand, Variant
from cubinet_aot.families.request import CopyRequest, require

_WARPS = 8
_MOST_SHARED_MEMORY = 96 * 1024
# By the destination's element size: for aligned tensors, then for any.
_TILES = {
    1: ([(128, 256), (64, 32)], [(64, 64), (32, 32)]),
    2: ([(128, 128), (32, 32)], [(64, 64), (16, 16)]),
    4: ([(64, 64), (32, 32)], [(64, 32), (16, 16)]),
    8: ([(32, 32)], [(32, 32)]),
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
    return 16 // max(ITEMSIZE[dtype] for dtype in _dtypes(request))


def rows(request: CopyRequest) -> Iterator[Variant]:
    target = _dtypes(request)[1]
    design = Design((2 * 32 * _WARPS * _vector(request),), "rows", _WARPS)
    yield _variant(request, "rows", design, None, Operand(target, "row", ITEMSIZE[target]))
    yield _variant(request, "rows", Design((4 * 32 * _WARPS,), "elements", _WARPS), None, None)


def transposes(request: CopyRequest) -> Iterator[Variant]:
    (source, target), vector = _dtypes(request), _vector(request)
    size = ITEMSIZE[target]
    aligned, loose = ([request.tile], [request.tile]) if request.tile else _TILES[size]
    if source != target and not request.tile:
        aligned, loose = [(128, 128) if size < 4 else (64, 64)], [(64, 32)]
    for tile in [*aligned, *loose]:
        require(
            all(side in (16, 32, 64, 128, 256) for side in tile),
            "needs a tile's sides to be powers of two from 16 to 256",
        )
        require(
            tile[0] * (max(128, tile[1] * size) + 8) <= _MOST_SHARED_MEMORY,
            "has too little shared memory for this tile",
        )
    for tile in aligned:
        if warps := min(_WARPS, tile[0] * tile[1] * size // 512, tile[1] // 4):
            reads = Operand(source, "row", vector * ITEMSIZE[source], (1, vector))
            writes = Operand(target, "column", 16, (16 // size, 1))
            yield _variant(request, "transpose", Design(tile, "transpose", warps), reads, writes)
    for tile in loose:
        yield _variant(request, "transpose", Design(tile, "transpose", _WARPS), None, None)


def shears(request: CopyRequest) -> Iterator[Variant]:
    (source, target), vector = _dtypes(request), _vector(request)
    size, reads = ITEMSIZE[target], [Operand(source, "row", ITEMSIZE[source])]
    if source == target and size < 4:
        # Narrow elements are bound by instructions, and an aligned source takes fewer.
        reads.append(Operand(source, "row", 16, (1, vector)))
    for tile, operand in product(_SHEARED_TILES[size][: None if source == target else 1], reads):
        design = Design(tile, "transpose", _WARPS if tile[0] * tile[1] > 1024 * vector else _WARPS // 2)
        yield _variant(request, "shear", design, operand, Operand(target, "column", size))


def channels(request: CopyRequest) -> Iterator[Variant]:
    for schedule in ("interleave", "deinterleave"):
        yield _variant(request, "channels", Design((4 * 32 * _WARPS * _vector(request),), schedule, _WARPS), None, None)
