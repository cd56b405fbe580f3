"""Element types, by torch's names."""

ITEMSIZE = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e8m0fnu": 1,
    "int16": 2,
    "uint16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
}
FLOATS = ("bfloat16", "float16", "float32")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
INT8 = ("int8", "uint8")


def dtype_name(dtype: object) -> str:
    """The name of a torch dtype. A name passes through."""
    return str(dtype).removeprefix("torch.")


def product_dtype(dtype: str) -> str:
    """What a GEMM on `dtype` returns unless told otherwise."""
    if dtype in FLOAT8:
        return "bfloat16"
    return {"int8": "int32", "uint8": "uint32"}.get(dtype, dtype)


def default_accumulator(dtype: str) -> str:
    """The accurate accumulator for inputs of `dtype`."""
    return "int32" if dtype in INT8 else "float32"


def copied_as(source: str, target: str) -> tuple[str, str]:
    """The dtypes of the artifacts that serve a copy. Without a cast only the width matters."""
    bits = f"uint{8 * ITEMSIZE[source]}"
    return (bits, bits) if source == target else (source, target)


def uses_tensor_cores(dtype: str, precision: str) -> bool:
    return dtype != "float32" or precision == "tf32"
