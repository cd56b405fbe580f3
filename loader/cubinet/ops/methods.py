"""The signatures of the operations. Running, planning and inspecting a call all go through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.ops.copy.problem import CopyProblem
from cubinet.ops.gemm import spec as gemm_calls
from cubinet.ops.scaled_gemm import spec as quantized_calls

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from cubinet.selection.problem import Problem

DESCRIBERS: dict[str, Callable[..., Problem]] = {
    "gemm": gemm_calls.gemm,
    "linear": gemm_calls.linear,
    "gated_linear": gemm_calls.gated_linear,
    "scaled_gemm": quantized_calls.scaled_gemm,
    "grouped_gemm": quantized_calls.grouped_gemm,
    "copy": CopyProblem,
}


class Operations:
    def launch(self, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Any:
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
            return self.launch("gemm", (out, a, b), (out_dtype, accumulator, tf32, epilogue))
        if not hasattr(operands, "keys"):
            raise ArgumentError(f"operands must map names to values, and is a {type(operands).__name__}")
        options: list[Any] = [out_dtype, accumulator, tf32, epilogue]
        tensors, scalars = [out, a, b], []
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
        return self.launch("gemm", tensors, tuple(options), scalars)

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
        return self.launch("linear", (out, x, weight, bias, residual), (activation, out_dtype))

    def gated_linear(self, x: Tensor, weight: Tensor, *, activation: str = "silu", out: Tensor | None = None) -> Tensor:
        """`activation(x @ gate.T) * (x @ up.T)`, where `weight` (2I, K) holds the gate rows, then the up rows."""
        return self.launch("gated_linear", (out, x, weight), (activation,))

    def scaled_gemm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        *,
        out: Tensor | None = None,
        out_dtype: dtype | str | None = None,
        fast_accumulate: bool = False,
    ) -> Tensor:
        """FP8 or INT8 `a @ b` with float32 scales, plus `bias`. The result is bfloat16 unless told otherwise.

        Each scale is one value, or (M, 1) and (1, N); or they are (M, K/128) and (K/128, N/128), rounded up.
        """
        return self.launch("scaled_gemm", (out, a, b, scale_a, scale_b, bias), (out_dtype, fast_accumulate))

    def grouped_gemm(
        self,
        a: Tensor,
        b: Tensor,
        offsets: Tensor,
        *,
        scale_a: Tensor | None = None,
        scale_b: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Rows `offsets[e - 1]:offsets[e]` of `a` (T, K) times `b[e]`, for `b` (E, K, N). Later rows are zero.

        `offsets` is int32, and read on the device. FP8 takes block scales (T, K/128) and (E, K/128, N/128).
        """
        return self.launch("grouped_gemm", (out, a, b, scale_a, scale_b, offsets), ())

    def copy(
        self, src: Tensor, *, out: Tensor | None = None, out_dtype: dtype | str | None = None, pad: float | None = None
    ) -> Tensor:
        """Any strided copy; without `out`, to a contiguous result.

        With `pad`, `out` may be larger: `src` goes at index 0 and the rest is filled.
        """
        return self.launch("copy", (out, src), (out_dtype, pad if pad is None else _exactly(pad)))

    def run(self, name: str, *args: Any) -> None:
        """A user's own kernel, with the operands that its `[[custom]]` entry declares, in that order."""
        if not (scalars := [arg for arg in args if isinstance(arg, (int, float))]):
            return self._without_result(self.launch("run", args, (name, ("tensor",) * len(args))))
        kinds = tuple(
            ["int" if isinstance(arg, int) else "float" if isinstance(arg, float) else "tensor" for arg in args]
        )
        tensors = [arg for arg, kind in zip(args, kinds, strict=True) if kind == "tensor"]
        return self._without_result(self.launch("run", tensors, (name, kinds), scalars))

    def _without_result(self, launched: Any) -> Any:
        return None


class Call(NamedTuple):
    op: str
    tensors: Sequence[Any]
    options: tuple[Any, ...]


class Recorder(Operations):
    """Its operations return the call in place of making it."""

    def launch(self, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Call:
        return Call(op, tensors, options)

    def _without_result(self, launched: Any) -> Any:
        return launched


def _exactly(pad: object) -> int | str:
    """As keys, floats will not do: -0.0 equals 0.0, and NaN equals nothing."""
    if not isinstance(pad, Real):
        raise ArgumentError(f"pad must be a number, not {type(pad).__name__}")
    return int(pad) if isinstance(pad, Integral) else float(pad).hex()
