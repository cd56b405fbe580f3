"""What every GEMM family requires of a request, and the parts of a variant that they fill in alike."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from cubinet.epilogue.built_in import BUILT_IN
from cubinet.format.dtypes import FLOAT8, FLOATS, default_accumulator, product_dtype
from cubinet.format.schema import Design, Graph, Operand, Variant
from cubinet_aot.families.request import GemmRequest, Unsupported, require

Shape = TypeVar("Shape")


@cache
def _built_in(name: str) -> Graph:
    return BUILT_IN[name].trace()


def completed(request: GemmRequest) -> Any:
    """With the types that it left open, and the epilogue that its scaling implies."""
    dtype, graph = request.dtype, request.epilogue
    if request.scaling != "none":
        scalable = FLOAT8 if request.scaling == "block" else (*FLOAT8, "int8")
        require(dtype in scalable, f"has {request.scaling} scaling only for {', '.join(scalable)}")
        require(graph is None, "takes no epilogue with scaling")
        graph = None if request.grouped else _built_in("scaled" if request.scaling == "row" else "bias")
    if request.grouped:
        is_plain = dtype in ("bfloat16", "float16") and request.scaling == "none" and graph is None
        require(
            is_plain or request.scaling == "block",
            "groups only 16-bit floats and block-scaled float8, with no epilogue",
        )
    b_dtype, accumulator = request.b_dtype or dtype, request.accumulator or default_accumulator(dtype)
    out_dtype = request.out_dtype or ("bfloat16" if request.scaling != "none" else product_dtype(dtype))
    require(b_dtype == dtype or {dtype, b_dtype} <= set(FLOAT8), "needs A and B of one dtype, or both float8")
    require(
        accumulator == default_accumulator(dtype) or accumulator == dtype == "float16",
        f"cannot accumulate {dtype} in {accumulator}",
    )
    allowed = FLOATS if graph or accumulator != "int32" else (product_dtype(dtype),)
    require(out_dtype in allowed, f"gives this product in {' or '.join(allowed)}")
    suits = {"full": True, "tf32": dtype == "float32", "fast": dtype in FLOAT8 and request.scaling == "row"}
    require(suits[request.precision], f"has no precision {request.precision!r} for this product")
    require(not request.tile or len(request.tile) > 1, "takes a tile of [M, N] or [M, N, K]")
    return request._replace(b_dtype=b_dtype, out_dtype=out_dtype, accumulator=accumulator, epilogue=graph)


def is_gated(request: GemmRequest) -> bool:
    return request.epilogue is not None and request.epilogue.gated


def fragment_columns(width: int, widest: int) -> int:
    """The widest fragment that tiles a warp's `width`."""
    return next(count for count in (64, 32, 16, 8) if count <= widest and width % count == 0)


def gemm_variant(
    request: GemmRequest, family: str, operands: Sequence[Operand], design: Design, max_k: int | None = None
) -> Variant:
    return Variant(
        op="gemm",
        family=family,
        arch=request.arch,
        operands=dict(zip(("a", "b", "out"), operands, strict=True)),
        design=design,
        accumulator=request.accumulator,
        precision=request.precision,
        max_k=max_k,
        block_scaled=request.scaling == "block",
        grouped=request.grouped,
        epilogue=request.epilogue,
    )


def those_possible(shapes: Sequence[Shape], variant: Callable[[Shape], Variant]) -> Iterator[Variant]:
    """If none is, the first one's reason stands for all."""
    refusals = []
    for shape in shapes:
        try:
            yield variant(shape)
        except Unsupported as refusal:
            refusals.append(refusal)
    if len(refusals) == len(shapes):
        raise refusals[0] if refusals else Unsupported("has no design for this combination")
