"""The variants of the warp-level GEMM."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from cubinet.epilogue.built_in import is_users
from cubinet.format.dtypes import FLOAT8, ITEMSIZE
from cubinet.format.schema import Design, Operand, Variant
from cubinet_aot.families.gemm import completed, fragment_columns, gemm_variant, is_gated, those_possible
from cubinet_aot.families.request import GemmRequest, require
from cubinet_aot.families.warp_layout import warp_grid

SHARED_MEMORY = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100f": 227, "sm_120f": 99}  # KiB
_LINE = 128


def variants(request: GemmRequest) -> Iterator[Variant]:
    require(request.dtype not in FLOAT8, "takes no float8")
    require(not request.grouped, "takes no groups")
    require(request.schedule is None, "has no schedule to choose")
    require(set(request.cluster or ()) <= {1}, "has no clusters")
    request, size = completed(request), ITEMSIZE[request.dtype]
    if "any" in (request.a_layout, request.b_layout) or (request.alignment or 16) <= size:
        request = request._replace(a_layout="any", b_layout="any", alignment=size)
    require(not is_gated(request) or request.b_layout != "row", "does not gate a row-major B")
    is_wide = request.alignment in (None, 16)
    # Where the Hopper family applies it is faster, and this one is built only if asked for by name.
    hopper_applies = request.arch == "sm_90a" and is_wide and size < 4
    hopper_applies &= size == 2 or (request.a_layout, request.b_layout) == ("row", "column")
    hopper_applies &= not is_gated(request) or (request.out_alignment or 16) == 16
    require(request.family or not hopper_applies, 'leaves aligned inputs on sm_90a to "hopper", unless family = "warp"')
    tiles = [request.tile] if request.tile else [(128, 128), (64, 64), (16, 64)] if is_wide else [(64, 64)]
    return those_possible(tiles, partial(_variant, request))


def _variant(request: Any, tile: tuple[int, ...]) -> Variant:
    size, out_size, alignment = ITEMSIZE[request.dtype], ITEMSIZE[request.out_dtype], request.alignment or 16
    transposes_slowly = size != 2 and (request.a_layout == "column" or request.b_layout == "row")
    # Where each instruction moves only a few bytes, stages are half as deep.
    # So are those of a large 16-bit tile, which then has registers to spare and runs faster.
    is_shallow = alignment < 4 or (transposes_slowly and size == 1) or (size == 2 and tile[:2] == (128, 128))
    m, n, k = (*tile, (_LINE // 2 if is_shallow else _LINE) // size)[:3]
    require(
        {m, n} <= {16, 32, 64, 128, 256} and n >= 64, "needs a tile's M and N to be powers of two, 16 and 64 to 256"
    )
    require(k * size in (64, 128, 256), "needs the tile's K to span 64, 128 or 256 bytes")
    require(request.a_layout != "column" or m * size >= 64, "needs a taller tile for column-major A")
    per_warp = 64 * 64 if request.uses_tensor_cores and alignment == 16 and not transposes_slowly else 64 * 32
    warps = max(4, m * n // per_warp)
    require(warps <= 8, f"has too few registers for a {m} × {n} tile")
    require(min(m, n) * k * size >= 32 * warps * alignment, "needs a larger tile for this access width")
    stage, capacity = (m + n) * k * size, SHARED_MEMORY[request.arch] * 1024
    stages = request.stages or (2 if alignment < 4 else max(2, min(3 if stage > 16384 else 4, capacity // stage)))
    require(stages * stage <= capacity, f"has too little shared memory on {request.arch} for a {m} × {n} × {k} tile")

    design = Design((m, n, k), "tiled", warps, stages, store="staged")
    width = n // warp_grid(design)[1] // (1 + is_gated(request))
    require(width >= 16, "needs a wider tile for a gate")
    widest = min(_LINE // out_size, 16 if is_users(request.epilogue) else 32 if request.epilogue else 64)
    design = replace(design, fragment=(16, fragment_columns(width, widest)))

    def operand(dtype: str, layout: Any) -> Operand:
        # `cp.async` can stop within an access; the plain loads of narrower ones cannot.
        count = alignment // size if alignment < 4 else 1
        return Operand(dtype, layout, alignment, (count, 1) if layout == "column" else (1, count))

    inputs = operand(request.dtype, request.a_layout), operand(request.b_dtype, request.b_layout)
    return gemm_variant(request, "warp", (*inputs, Operand(request.out_dtype, "any", out_size)), design)
