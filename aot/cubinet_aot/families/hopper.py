"""The variants of the Hopper GEMM."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from cubinet.dtypes import ITEMSIZE
from cubinet.schema import Design, Operand, Variant
from cubinet_aot.builtin_epilogues import is_users
from cubinet_aot.families.gemm import completed
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.families.request import GemmRequest, Unsupported, require

_LINE = 128
_MOST_STAGES = 16
_MOST_ACCUMULATORS = 208  # registers per thread


class _Shape(NamedTuple):
    """A tile below 64 rows is swapped. `budget` is the KiB of shared memory that its stages may take."""

    m: int
    n: int
    schedule: str = "cooperative"
    cluster: tuple[int, ...] = (2, 2, 1)
    budget: int = 227


_SHAPES = (
    _Shape(128, 256),
    _Shape(128, 192, "pingpong"),
    _Shape(128, 128, "pingpong"),
    _Shape(64, 128, cluster=(2, 2, 4)),
    _Shape(16, 64, cluster=(1, 1, 8), budget=112),
)


def variants(request: GemmRequest) -> Iterator[Variant]:
    require(request.arch == "sm_90a", "needs sm_90a")
    require(request.dtype in ("bfloat16", "float16"), "takes 16-bit floats")
    require(request.alignment in (None, 16), "needs 16-byte aligned inputs")
    require(
        request.schedule in (None, "cooperative", "pingpong"), "has the schedules cooperative and pingpong"
    )
    request = completed(request)
    shapes = [shape for shape in _SHAPES if request.schedule in (None, shape.schedule)]
    if request.tile:
        require(len(request.tile) > 1, "takes a tile of [M, N] or [M, N, K]")
        m, n = request.tile[:2]
        narrow = _Shape(m, n, request.schedule or "cooperative", (1, 1, 8) if m < 64 else (2, 2, 1))
        shapes = [shape for shape in shapes if shape[:2] == (m, n)] or [narrow]
    refusals = []
    for shape in shapes:
        try:
            yield _variant(request, shape)
        except Unsupported as refusal:
            refusals.append(refusal)
    if len(refusals) == len(shapes):
        raise refusals[0]


def _variant(request: Any, shape: _Shape) -> Variant:
    size, out_size = ITEMSIZE[request.dtype], ITEMSIZE[request.out_dtype]
    gated = bool(request.epilogue and request.epilogue.gated)
    m, n, k = shape.m, shape.n, request.tile[2] if request.tile and len(request.tile) > 2 else _LINE // size
    cluster = (*(request.cluster or shape.cluster), 1)[:3]
    is_narrow = m < 64 or (m <= 64 and cluster[2] == 8)
    swap = is_narrow or request.out_layout == "column"
    p, q = (n, m) if swap else (m, n)
    teams = 2 if shape.schedule == "pingpong" else 1
    team_warps = 4 if teams == 2 or p % 128 else 8
    accumulators = p * q // (32 * team_warps)

    require(p % 64 == 0 and p <= 256, f"needs the tile's {'N' if swap else 'M'} to be 64, 128, 192 or 256")
    step = 8 if is_narrow else 32
    require(
        q % step == 0 and q <= 256,
        f"needs the tile's {'M' if swap else 'N'} to be a multiple of {step} up to 256",
    )
    require(
        k * size in (_LINE, 2 * _LINE, 4 * _LINE) and k <= 256,
        "needs the tile's K to span 128, 256 or 512 bytes",
    )
    require(accumulators <= _MOST_ACCUMULATORS, f"has too few registers for a {m} × {n} tile")
    require(
        request.a_layout == "row" or m % 64 == 0,
        "needs the tile's M to be a multiple of 64 for column-major A",
    )
    require(
        request.b_layout == "column" or n % 64 == 0,
        "needs the tile's N to be a multiple of 64 for row-major B",
    )
    require("any" not in (request.a_layout, request.b_layout), "needs row- or column-major inputs")
    require(
        max(cluster[:2]) <= 2 and cluster[2] <= 8, "clusters at most 2 blocks along M and N, and 8 along K"
    )
    require(cluster[1] == 1 or m % 16 == 0, "shares A only in tiles whose M is a multiple of 16")
    require(teams == 1 or cluster[2] == 1, "splits K only in the cooperative schedule")
    require(not gated or request.b_layout == "column", "gates only a column-major B")

    out_alignment = max(request.out_alignment or 16, out_size)
    store: Any = "direct" if is_narrow or request.out_layout == "any" or (gated and swap) else "tma"
    if store == "tma" and out_alignment < 16:
        store = "staged"
    # TMA writes whole 16-byte pieces, even past the end of a row. A gate's halves alternate in eights.
    piece, gate_block = 16 // out_size if store == "tma" else 1, 8 if gated else 1
    multiple = (piece, gate_block) if swap else (1, max(piece, gate_block))
    out_layout = "any" if store == "direct" else request.out_layout
    out = Operand(request.out_dtype, out_layout, 16 if store == "tma" else out_size, multiple)

    # A fragment is as wide as a swizzle line, unless its values would crowd the accumulators out.
    width = q // 2 if gated and not swap else q
    pressures = (accumulators > 128) + gated + is_users(request.epilogue) if request.epilogue else 0
    widest = min(_LINE // out_size, max(64 >> pressures, 32 if store == "staged" else 16))
    columns = next(count for count in (64, 32, 16, 8) if count <= widest and width % count == 0)
    require(store != "staged" or columns >= 32, "needs a wider tile for an unaligned gated output")
    fragment = (columns, 8 if gated else 16) if swap else (16, columns)

    operands = {
        "a": Operand(request.dtype, request.a_layout, 16),
        "b": Operand(request.b_dtype, request.b_layout, 16),
        "out": out,
    }
    design = Design((m, n, k), shape.schedule, teams * team_warps, 0, cluster, swap, store, fragment)
    for stages in (
        [request.stages]
        if request.stages
        else range(min(_MOST_STAGES, 227 * 1024 // ((m + n) * k * size)), 1, -1)
    ):
        require(2 <= stages <= 32, "needs 2 to 32 stages")
        variant = Variant(
            op="gemm",
            family="hopper",
            arch=request.arch,
            operands=operands,
            design=replace(design, stages=stages),
            accumulator=request.accumulator,
            precision=request.precision,
            epilogue=request.epilogue,
        )
        memory = SharedMemory(variant)
        if memory.fits and (request.stages or memory.size <= shape.budget * 1024):
            return variant
    raise Unsupported(
        f"has too little shared memory for a {m} × {n} × {k} tile with these stages and cluster"
    )
