"""How an epilogue declares its operands."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from cubinet.epilogue.tracing import Epilogue, EpilogueError
from cubinet.format.dtypes import FLOATS, dtype_name
from cubinet.format.schema import Extent, Port


class _Written(NamedTuple):
    port: Port


def _tensor(kind: Extent, dtype: object, optional: bool) -> Port:
    name = dtype_name(dtype)
    if name not in (*FLOATS, "input", "out"):
        raise EpilogueError(f'an operand\'s dtype is {", ".join(FLOATS)}, "input" or "out", not {name}')
    return Port("", kind, name, optional)


def Full(dtype: object = "out", *, optional: bool = False) -> Port:
    """A tensor of shape (M, N) or (L, M, N). The dtypes "input" and "out" follow those of the GEMM."""
    return _tensor("full", dtype, optional)


def Row(dtype: object = "out", *, optional: bool = False) -> Port:
    """A tensor of shape (N,) or (L, 1, N)."""
    return _tensor("row", dtype, optional)


def Column(dtype: object = "out", *, optional: bool = False) -> Port:
    """A tensor of shape (M, 1) or (L, M, 1)."""
    return _tensor("column", dtype, optional)


def DeviceScalar(dtype: object = "float32", *, optional: bool = False) -> Port:
    """A tensor of shape (1,) or (L, 1, 1), read on the device."""
    return _tensor("device_scalar", dtype, optional)


def Scalar() -> Port:
    """A Python number, passed as a float32 with each launch."""
    return Port("", "scalar")


def Choice(*options: str) -> Port:
    """One of these names, picked at the call and read with `switch`. The first is the default."""
    if len(set(options)) < max(2, len(options)) or not all(isinstance(name, str) for name in options):
        raise EpilogueError("a Choice needs two or more different names")
    return Port("", "choice", options=options)


def Output(dtype: object = "out") -> _Written:
    """An extra output of the same shape as `out`."""
    return _Written(Full(dtype))


def _reduction(reduce: Literal["sum", "max", "min"]) -> Callable[[Port], _Written]:
    def declare(target: Port) -> _Written:
        if not isinstance(target, Port) or target.kind not in ("row", "column", "device_scalar") or target.optional:
            raise EpilogueError("a reduction goes to a Row(), a Column() or a DeviceScalar(), and is not optional")
        return _Written(replace(target, reduce=reduce))

    return declare


Sum, Max, Min = _reduction("sum"), _reduction("max"), _reduction("min")


def epilogue(*, gated: bool = False, **operands: Port | _Written) -> Callable[[Callable[..., Any]], Epilogue]:
    """Declare a function as an epilogue, with one keyword for each operand and extra output.

    With `gated`, the function takes the left and right halves of the product and `out` is half as wide.
    """
    for name, declared in operands.items():
        if not isinstance(declared, Port | _Written):
            raise EpilogueError(f"{name} must be declared by a call such as Full(...), Row(...) or Scalar()")
    if "out" in operands:
        raise EpilogueError("out is the GEMM's own result; give the operand another name")
    inputs = {name: port for name, port in operands.items() if isinstance(port, Port)}
    outputs = {name: written.port for name, written in operands.items() if isinstance(written, _Written)}
    return lambda function: Epilogue(function, inputs, outputs, gated)
