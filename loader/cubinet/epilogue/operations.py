"""The operations of an epilogue: one table for the kernel, the torch reference and the docs."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

LOG2_E = math.log2(math.e)
# Coefficients of log2(Φ(-x)) for x >= 0, lowest first. The last is negative, so the tail falls to zero
# without a clamp. Φ comes out within 4e-8, or within 2e-6 from the short one, for results of 16 bits.
_NORMAL_TAIL = (
    -1.0, -1.15110818, -0.459173153, -0.0526283125, 0.00728778211, -0.00033093345, -9.82515617e-05,
    1.96563434e-05, -1.12393162e-06,
)  # fmt: skip
_SHORT_NORMAL_TAIL = (-1.0, -1.15103813, -0.459570307, -0.0520225582, 0.0070589122, -0.000451409565)


class Operation(NamedTuple):
    """`lower` takes the kernel's primitives and `reference` the torch module; then come the arguments.

    `signature` has a letter for each argument and one for the result: f for a float, b for a condition.
    """

    spelling: str
    signature: str
    lower: Callable[..., Any]
    reference: Callable[..., Any]


def _logistic(gpu: Any, exponent: Any) -> Any:
    return gpu.reciprocal(1.0 + gpu.exp2(exponent))


def _gelu(gpu: Any, x: Any) -> Any:
    size = gpu.abs(x)
    exponent, *coefficients = reversed(_NORMAL_TAIL if gpu.keeps_float32 else _SHORT_NORMAL_TAIL)
    for coefficient in coefficients:
        exponent = gpu.fma(exponent, size, coefficient)
    tail = gpu.exp2(exponent)
    return x * gpu.where(x < 0.0, tail, 1.0 - tail)


def _gelu_tanh(gpu: Any, x: Any) -> Any:
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x * _logistic(gpu, x * gpu.fma(x * x, scale * 0.044715, scale))


def _tanh(gpu: Any, x: Any) -> Any:
    # The hardware's tanh has 11 bits. The logistic form cancels near zero, where the series is exact.
    square = x * x
    series = gpu.fma(gpu.fma(gpu.fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0)
    return gpu.where(square < 0.04, x * series, gpu.fma(_logistic(gpu, x * (2 * LOG2_E)), -2.0, 1.0))


def _python(spelling: str, signature: str, function: Callable[..., Any]) -> Operation:
    def apply(_: Any, *args: Any) -> Any:
        return function(*args)

    return Operation(spelling, signature, apply, apply)


def _primitive(spelling: str, signature: str) -> Operation:
    def apply(module: Any, *args: Any) -> Any:
        return getattr(module, spelling.partition("(")[0])(*args)

    return Operation(spelling, signature, apply, apply)


OPERATIONS = {
    "add": Operation("x + y", "fff", lambda gpu, x, y: gpu.add(x, y), lambda torch, x, y: x + y),
    "sub": Operation("x - y", "fff", lambda gpu, x, y: gpu.subtract(x, y), lambda torch, x, y: x - y),
    "mul": _python("x * y", "fff", operator.mul),
    "truediv": Operation("x / y", "fff", lambda gpu, x, y: gpu.divide(x, y), lambda torch, x, y: x / y),
    "neg": _python("-x", "ff", operator.neg),
    "lt": _python("x < y", "ffb", operator.lt),
    "le": _python("x <= y", "ffb", operator.le),
    "gt": _python("x > y", "ffb", operator.gt),
    "ge": _python("x >= y", "ffb", operator.ge),
    "eq": _python("x == y", "ffb", operator.eq),
    "ne": Operation("x != y", "ffb", lambda gpu, x, y: ~(x == y), lambda torch, x, y: x != y),
    "and": _python("p & q", "bbb", operator.and_),
    "or": _python("p | q", "bbb", operator.or_),
    "invert": _python("~p", "bb", operator.invert),
    "where": _primitive("where(p, x, y)", "bfff"),
    "maximum": _primitive("maximum(x, y)", "fff"),
    "minimum": _primitive("minimum(x, y)", "fff"),
    "abs": _primitive("abs(x)", "ff"),
    "exp": Operation("exp(x)", "ff", lambda gpu, x: gpu.exp2(x * LOG2_E), lambda torch, x: x.exp()),
    "tanh": Operation("tanh(x)", "ff", _tanh, lambda torch, x: x.tanh()),
    "sigmoid": Operation("sigmoid(x)", "ff", lambda gpu, x: _logistic(gpu, x * -LOG2_E), lambda torch, x: x.sigmoid()),
    "relu": Operation("relu(x)", "ff", lambda gpu, x: gpu.maximum(x, 0.0), lambda torch, x: x.relu()),
    "gelu": Operation("gelu(x)", "ff", _gelu, lambda torch, x: torch.nn.functional.gelu(x)),
    "gelu_tanh": Operation(
        "gelu_tanh(x)", "ff", _gelu_tanh, lambda torch, x: torch.nn.functional.gelu(x, approximate="tanh")
    ),
    "silu": Operation(
        "silu(x)", "ff", lambda gpu, x: x * _logistic(gpu, x * -LOG2_E), lambda torch, x: torch.nn.functional.silu(x)
    ),
}
