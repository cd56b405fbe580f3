"""Write a GEMM's epilogue as a Python function. See docs/epilogues.md."""

from builtins import abs
from functools import partial

from cubinet.epilogue.declarations import (
    Choice,
    Column,
    DeviceScalar,
    Full,
    Max,
    Min,
    Output,
    Row,
    Scalar,
    Sum,
    epilogue,
)
from cubinet.epilogue.tracing import apply as _apply
from cubinet.epilogue.tracing import if_given, switch

maximum = partial(_apply, "maximum")
minimum = partial(_apply, "minimum")
where = partial(_apply, "where")
exp = partial(_apply, "exp")
tanh = partial(_apply, "tanh")
sigmoid = partial(_apply, "sigmoid")
relu = partial(_apply, "relu")
gelu = partial(_apply, "gelu")
gelu_tanh = partial(_apply, "gelu_tanh")
silu = partial(_apply, "silu")

__all__ = [
    "Choice", "Column", "DeviceScalar", "Full", "Max", "Min", "Output", "Row", "Scalar", "Sum", "abs",
    "epilogue", "exp", "gelu", "gelu_tanh", "if_given", "maximum", "minimum", "relu", "sigmoid", "silu",
    "switch", "tanh", "where",
]  # fmt: skip
