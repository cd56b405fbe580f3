"""The variants of the GEMMs that come from NVIDIA's `nvidia-cutlass-operators` package."""

from collections.abc import Iterator
from importlib import metadata

from cubinet.format.schema import Design, Layout, Operand, Variant, sha256
from cubinet_aot.errors import BuildError
from cubinet_aot.families.gemm import product_of
from cubinet_aot.families.request import ClusterShape, GemmRequest, require
from cubinet_aot.families.units import KIB, LINE, VECTOR, elements_in

PACKAGE = "nvidia-cutlass-operators"
# The package lists smaller tiles for this kernel too, but builds this one for them all.
_TILED = Design((128, 128, 32), "tiled", 4, stages=4, store="staged")
# From small to large. Chosen by reasoning, not by measurement.
_PERSISTENT = ((64, 32), (64, 128), (128, 64), (128, 128), (256, 128), (256, 256))


def fingerprint() -> str:
    """The package's version and files, read without importing it."""
    try:
        package = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError:
        raise BuildError(f'the family "operators" needs the package {PACKAGE}; install cubinet[blackwell]') from None
    lines = (package.read_text("RECORD") or "").splitlines()
    files = sorted(line for line in lines if line.startswith("cutlass/") and ".py,sha256=" in line)
    return sha256("\n".join([package.version, *files]).encode())


def variants(request: GemmRequest) -> Iterator[Variant]:
    # Its package is optional, so it never volunteers.
    if request.family != "operators":
        return
    require(request.dtype in ("bfloat16", "float16"), "takes bfloat16 and float16")
    require(request.epilogue is None and not request.grouped, "takes no epilogue and no groups")
    product = product_of(request)
    require(product.out_dtype == request.dtype, "gives the product in the inputs' dtype")
    require(product.accumulator == "float32", "accumulates in float32")
    require(
        request.a_layout == request.out_layout == "row" and request.b_layout != "any",
        "needs A and out row-major, and B row- or column-major",
    )
    require({request.alignment, request.out_alignment} <= {None, VECTOR}, "needs 16-byte aligned operands")
    require(request.schedule is None, "chooses its own schedule")
    operands = (
        _operand(product.a_dtype, "row"),
        _operand(product.b_dtype, request.b_layout),
        _operand(product.out_dtype, "row"),
    )
    if request.arch == "sm_100f":
        tiles = [request.tile] if request.tile else _PERSISTENT
        designs = [_persistent(request, m, n) for m, n, *_ in tiles]
    else:
        require(request.tile is None or request.tile[:2] == _TILED.tile[:2], "has only a 128 × 128 tile off sm_100f")
        require(set(request.cluster or ()) <= {1}, "has clusters only on sm_100f")
        designs = [_TILED]
    for design in designs:
        _, _, k = design.tile
        require(request.tile_k in (None, k), f"needs the tile's K to be {k}")
        require(request.stages in (None, design.stages), "chooses its own stages")
    yield from [product.variant("operators", operands, design) for design in designs]


def _operand(dtype: str, layout: Layout) -> Operand:
    """No kernel here can stop within 16 bytes, so lines must be whole pieces of that size."""
    piece = elements_in(dtype, VECTOR)
    return Operand(dtype, layout, VECTOR, (piece, 1) if layout == "column" else (1, piece))


def _persistent(request: GemmRequest, m: int, n: int) -> Design:
    require(m in (64, 128, 256), "needs the tile's M to be 64, 128 or 256")
    require(n in (32, 64, 128, 256), "needs the tile's N to be 32, 64, 128 or 256")
    blocks = 2 if m == 256 else 1  # that share a tile
    down, across, deep = request.cluster_or(ClusterShape(m=blocks))
    require(
        {down, across} <= {1, 2, 4} and down * across <= 8 and deep == 1,
        "clusters 1, 2 or 4 blocks along M and along N, at most 8 in all, and none along K",
    )
    require(down >= blocks, "needs a cluster of 2 or 4 blocks along M for a tile of 256 rows")
    # The package fills what barriers and two output buffers leave of shared memory. The kernel checks this count.
    out_buffer = 2 * min(4096, m // blocks * n)  # bytes, of 16-bit elements
    stage = (m + n) // blocks * LINE
    stages = (226 * KIB - 2 * out_buffer) // stage
    return Design((m, n, 64), "persistent", 4, stages, (down, across, 1), store="tma", two_cta=blocks == 2)
