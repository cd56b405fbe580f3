"""What every GEMM family requires of a request."""

from cubinet.dtypes import FLOAT8, FLOATS, default_accumulator, product_dtype
from cubinet_aot.families.request import GemmRequest, require


def completed(request: GemmRequest) -> GemmRequest:
    """With the types that it left open filled in."""
    dtype, graph = request.dtype, request.epilogue
    b_dtype, out_dtype = request.b_dtype or dtype, request.out_dtype or product_dtype(dtype)
    accumulator = request.accumulator or default_accumulator(dtype)
    require(b_dtype == dtype or {dtype, b_dtype} <= set(FLOAT8), "needs A and B of one dtype, or both float8")
    require(
        accumulator == default_accumulator(dtype) or accumulator == dtype == "float16",
        f"cannot accumulate {dtype} in {accumulator}",
    )
    allowed = FLOATS if graph or accumulator != "int32" else (product_dtype(dtype),)
    require(out_dtype in allowed, f"gives this product in {' or '.join(allowed)}")
    follows_input = graph and any(port.dtype == "input" for port in graph.tensors)
    require(dtype in FLOATS or not follows_input, f"cannot read an epilogue's operand in {dtype}")
    suits = {"full": True, "tf32": dtype == "float32", "fast": dtype in FLOAT8}[request.precision]
    require(suits, f"has no precision {request.precision!r} for {dtype}")
    return request._replace(b_dtype=b_dtype, out_dtype=out_dtype, accumulator=accumulator)
