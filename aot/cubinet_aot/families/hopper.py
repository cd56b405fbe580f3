"""The variants of the Hopper GEMM."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from cubinet.epilogue.built_in import is_users
from cubinet.format.dtypes import FLOAT8, ITEMSIZE
from cubinet.format.schema import Design, Operand, Variant
from cubinet_aot.families.gemm import completed, fragment_columns, gemm_variant, is_gated, those_possible
from cubinet_aot.families.hopper_memory import CAPACITY, SharedMemory
from cubinet_aot.families.hopper_shapes import Shape, default_shapes, narrow
from cubinet_aot.families.request import GemmRequest, Unsupported, require

_LINE = 128
_MOST_STAGES = 16
_MAX_K = {"int8": 2**16, "uint8": 2**15}  # WGMMA saturates where integer sums should wrap
_MOST_ACCUMULATORS = 192  # registers for each thread


def variants(request: GemmRequest) -> Iterator[Variant]:
    require(request.arch == "sm_90a", "needs sm_90a")
    require(request.alignment in (None, 16), "needs 16-byte aligned inputs")
    request, layouts = completed(request), (request.a_layout, request.b_layout)
    require("any" not in layouts, "needs row- or column-major inputs")
    if not request.uses_tensor_cores:
        require(request.a_layout == "row", "needs float32 A row-major")
    elif ITEMSIZE[request.dtype] != 2:
        require(layouts == ("row", "column"), "needs 8-bit and TF32 A row-major and B column-major")
    require(not is_gated(request) or request.b_layout == "column", "gates only a column-major B")
    shapes = [shape for shape in default_shapes(request) if request.schedule in (None, shape.schedule)]
    if request.tile:
        m, n = request.tile[:2]
        is_narrow = m < 64 or (m == 64 and (request.cluster or ())[2:] == (8,))
        is_narrow |= not request.uses_tensor_cores
        other = narrow(m, n, 1, 227) if is_narrow else Shape(m, n, request.schedule or "cooperative")
        other = other._replace(cluster=(*other.cluster[:2], 1)) if request.grouped else other
        shapes = [shape for shape in shapes if shape[:2] == (m, n)]
        # The warp family builds float32 too, so a tile that may spill here must be asked for.
        require(shapes or request.family or request.dtype != "float32", 'has other float32 tiles if family = "hopper"')
        shapes = shapes or [other]
    return those_possible(shapes, partial(_variant, request))


def _design(request: Any, shape: Shape) -> tuple[Design, int]:
    """All but the stages and the way out, and the registers that its accumulators take."""
    size, m, n = ITEMSIZE[request.dtype], shape.m, shape.n
    k = request.tile[2] if request.tile and len(request.tile) > 2 else shape.lines * _LINE // size
    cluster: Any = (*(request.cluster or shape.cluster), 1)[:3]
    is_narrow = m < 64 or shape.cluster[2] == 8
    # The instruction's rows come in 64s, so any other M goes along its columns.
    swap = is_narrow or request.out_layout == "column" or m not in (64, 128, 256)
    (p, q), names = ((n, m), "NM") if swap else ((m, n), "MN")
    teams = 2 if shape.schedule == "pingpong" else 1
    team_warps = 4 if teams == 2 or p % 128 else 8
    promotes = request.dtype in FLOAT8 and request.precision == "full"
    accumulators, step = p * q // (32 * team_warps) + promotes * q // 2, 8 if is_narrow else 16

    require(p in (64, 128, 192, 256), f"needs the tile's {names[0]} to be 64, 128, 192 or 256")
    if not request.uses_tensor_cores:
        require(m <= 64 and n in (64, 128), "needs a float32 tile's M to be at most 64, and its N 64 or 128")
        require(cluster[:2] == (1, 1), "clusters float32 only along K")
    require(q % step == 0 and q <= 256, f"needs the tile's {names[1]} to be a multiple of {step} up to 256")
    require(k * size in (_LINE, 2 * _LINE, 4 * _LINE), "needs the tile's K to span 128, 256 or 512 bytes")
    require(accumulators <= _MOST_ACCUMULATORS, f"has too few registers for a {m} × {n} tile")
    require(request.a_layout == "row" or m % 64 == 0, "needs column-major A in tiles of a multiple of 64 rows")
    require(request.b_layout == "column" or n % 64 == 0, "needs row-major B in tiles of a multiple of 64 columns")
    require(max(cluster[:2]) <= 2 and cluster[2] <= 8, "clusters at most 2 blocks along M and N, and 8 along K")
    require(cluster[1] == 1 or m % 16 == 0, "shares A only in tiles whose M is a multiple of 16")
    require(not is_gated(request) or n % 32 == 0, "gates only in tiles whose N is a multiple of 32")
    require(teams == 1 or cluster[2] == 1, "splits K only in the cooperative schedule")
    require(not request.grouped or teams == cluster[2] == 1, "runs groups cooperatively, without splitting K")
    store: Any = "direct" if is_narrow or request.out_layout == "any" or (is_gated(request) and swap) else "tma"
    if store == "tma" and (request.out_alignment or 16) < 16:
        store = "staged"
    if swap and store != "direct" and request.out_layout == "row":
        is_plain = store == "tma" and ITEMSIZE[request.out_dtype] == 2 and request.scaling != "block"
        require(is_plain, f"has tiles of {m} rows only for aligned 16-bit results without block scales")
    require(not (request.grouped and swap and store != "direct"), "writes groups row-major")
    return Design((m, n, k), shape.schedule, teams * team_warps, 0, cluster, swap, store), accumulators


def _variant(request: Any, shape: Shape) -> Variant:
    design, accumulators = _design(request, shape)
    (m, n, k), swap, store = design.tile, design.swap, design.store
    out_size, gated = ITEMSIZE[request.out_dtype], is_gated(request)

    # A fragment is as wide as a swizzle line, unless its values would crowd the accumulators out.
    has_work = request.epilogue or request.scaling == "block"
    pressures = (accumulators > 128) + gated + is_users(request.epilogue) if has_work else 0
    pressures += accumulators > 128 and request.scaling == "row" and design.schedule == "pingpong"
    widest = min(_LINE // out_size, max(64 >> pressures, 32 if store == "staged" else 16))
    columns = fragment_columns(m if swap else n // (1 + gated), widest)
    require(
        store != "staged" or accumulators <= 128 or not request.epilogue,
        "has too few registers for an unaligned output in this tile",
    )
    require(store != "staged" or columns >= 32, "needs a wider tile for an unaligned output")
    require(store == "direct" or columns >= 16, "needs a wider tile for a gate")
    design = replace(design, fragment=(columns, 8 if gated else 16) if swap else (16, columns))

    # TMA writes whole 16-byte pieces, even past the end of a row. A gate's halves alternate in eights.
    piece, gate_block = 16 // out_size if store == "tma" else 1, 8 if gated else 1
    out = Operand(
        request.out_dtype,
        "any" if store == "direct" else request.out_layout,
        piece * out_size,
        (piece, gate_block) if request.out_layout == "column" else (1, max(piece, gate_block)),
    )
    operands = (Operand(request.dtype, request.a_layout, 16), Operand(request.b_dtype, request.b_layout, 16), out)
    most = min(_MOST_STAGES, CAPACITY // ((m + n) * k * ITEMSIZE[request.dtype]))
    for stages in [request.stages] if request.stages else range(most, 1, -1):
        variant = gemm_variant(request, "hopper", operands, replace(design, stages=stages), _MAX_K.get(request.dtype))
        memory = SharedMemory(variant)
        if memory.fits and (request.stages or memory.size <= shape.budget * 1024):
            return variant
    raise Unsupported(f"has too little shared memory for a {m} × {n} × {k} tile with these stages and cluster")
