"""The signatures of the operations. Running, planning and inspecting a call all go through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from cubinet.errors import ArgumentError
from cubinet.problems import gemm_calls
from cubinet.problems.copy import CopyProblem

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from cubinet.problems.base import Problem

DESCRIBERS: dict[str, Callable[..., Problem]] = {
    "gemm": gemm_calls.gemm,
    "linear": gemm_calls.linear,
    "gated_linear": gemm_calls.gated_linear,
    "copy": CopyProblem,
}


class Operations:
    def _call(
        self, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()
    ) -> Any:
        """`tensors` start with `out`. `options` shape the plan; `scalars` may change with every launch."""
        raise NotImplementedError

    def gemm(
        self,
        a: Tensor,
        b: Tensor,
        *,
        out: Tensor | None = None,
        out_dtype: dtype | str | None = None,
        accumulator: dtype | str | None = None,
        tf32: bool = False,
        epilogue: str | None = None,
        operands: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """`a @ b` for (M, K) @ (K, N), or batched (L, M, K) @ (L, K, N) where either side may be 2-D.

        `epilogue` names a function in the bundle, and `operands` holds its inputs and extra outputs.
        """
        if not operands:
            return self._call("gemm", (out, a, b), (out_dtype, accumulator, tf32, epilogue))
        tensors, options, scalars = [out, a, b], [out_dtype, accumulator, tf32, epilogue], []
        for name in sorted(operands):
            value = operands[name]
            if hasattr(value, "data_ptr"):
                options.append((name, len(tensors)))
                tensors.append(value)
            elif isinstance(value, str):
                options.append((name, value))
            elif isinstance(value, Real):
                options.append((name, None))
                scalars.append(float(value))
            elif value is not None:
                raise ArgumentError(
                    f"the operand {name} must be a tensor, a number or a name, not {type(value).__name__}"
                )
        return self._call("gemm", tensors, tuple(options), scalars)

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        out_dtype: dtype | str | None = None,
    ) -> Tensor:
        """`activation(x @ weight.T + bias) + residual`, for `x` (..., K) and `weight` (N, K)."""
        return self._call("linear", (out, x, weight, bias, residual), (activation, out_dtype))

    def gated_linear(
        self, x: Tensor, weight: Tensor, *, activation: str = "silu", out: Tensor | None = None
    ) -> Tensor:
        """`activation(x @ gate.T) * (x @ up.T)`, where `weight` (2I, K) holds the gate rows, then the up rows."""
        return self._call("gated_linear", (out, x, weight), (activation,))

    def copy(
        self,
        src: Tensor,
        *,
        out: Tensor | None = None,
        out_dtype: dtype | str | None = None,
        pad: float | None = None,
    ) -> Tensor:
        """Any strided copy; without `out`, to a contiguous result.

        With `pad`, `out` may be larger: `src` goes at index 0 and the rest is filled.
        """
        return self._call("copy", (out, src), (out_dtype, pad if pad is None else _exactly(pad)))


def _exactly(pad: object) -> int | str:
    """As keys, floats will not do: -0.0 equals 0.0, and NaN equals nothing."""
    if not isinstance(pad, Real):
        raise ArgumentError(f"pad must be a number, not {type(pad).__name__}")
    return int(pad) if isinstance(pad, Integral) else float(pad).hex()
