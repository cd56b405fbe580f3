"""`scaled_gemm`: an 8-bit product with tensor, row or block scales."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.abi import port_slot
from cubinet.format.dtypes import FLOAT8, FLOATS
from cubinet.format.view import View
from cubinet.ops.gemm import shapes
from cubinet.ops.gemm.problem import Bound, GemmProblem, Matrices
from cubinet.ops.gemm.scales import SCALES, block_shapes, bound_scale, given_scales
from cubinet.ops.gemm.traits import Mode, linear_epilogues
from cubinet.ops.spec import (
    OUT,
    Arithmetic,
    Call,
    Definitions,
    Example,
    Given,
    Operand,
    Result,
    Spec,
    asked_dtype,
    check_dtype,
    optional_dtype,
)
from cubinet.ops.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_OUT = "bfloat16"


class ScaledOptions(NamedTuple):
    out_dtype: str | None
    fast_accumulate: bool


class ScaledGemm(Spec[ScaledOptions]):
    name = "scaled_gemm"
    kind = "gemm"
    operands = (
        OUT,
        Operand("a", by_row=True),
        Operand("b", is_weight=True),
        Operand("scale_a", optional=True, by_row=True),  # so that `given_scales` says what is needed
        Operand("scale_b", optional=True),
        Operand("bias", optional=True),
    )
    keyed_by = (1, 2)

    def options(self, given: Given, definitions: Definitions) -> ScaledOptions:
        out_dtype, fast_accumulate = given
        return ScaledOptions(optional_dtype(out_dtype), fast_accumulate)

    def result(self, views: Mapping[str, View], options: ScaledOptions) -> Result:
        return Result((views["a"].shape[0], views["b"].shape[-1]), asked_dtype(views, options.out_dtype, _DEFAULT_OUT))

    def problem(self, views: Mapping[str, View], options: ScaledOptions) -> GemmProblem:
        a, b = views["a"], views["b"]
        if (len(a.shape), len(b.shape)) != (2, 2) or a.shape[1] != b.shape[0]:
            raise ArgumentError(f"a must be (M, K) and b (K, N), not {a.shape} and {b.shape}")
        if a.dtype not in (*FLOAT8, "int8"):
            raise ArgumentError(f"a is {a.dtype}; scaled_gemm takes {', '.join(FLOAT8)} and int8")
        scale_a, scale_b = given_scales(views)
        views = self.with_out(views, options)
        out = views["out"]
        if out.dtype not in FLOATS:
            raise ArgumentError(f"the result of scaled_gemm can be {', '.join(FLOATS)}, not {out.dtype}")
        shapes.check_dtypes(views, "a", "b", out.dtype)

        m, n = out.shape
        bound = {}
        if bias := views.get("bias"):
            check_dtype(bias, "bias", out.dtype)
            bound[port_slot("bias")] = Bound("bias", (0, *bias.broadcast((1, n), "bias")))
        if _has_line_scales(views):
            slots = [port_slot(name) for name in SCALES]
            mode = Mode(("scaled",), precision="fast" if options.fast_accumulate and a.dtype in FLOAT8 else "full")
        elif (scale_a.shape, scale_b.shape) == block_shapes(a, b) and a.dtype in FLOAT8:
            slots = [*SCALES]
            mode = Mode(linear_epilogues("bias") if bias else linear_epilogues(), block_scaled=True)
        else:
            of_a, of_b = block_shapes(a, b)
            raise ArgumentError(
                f"scale_a has shape {scale_a.shape} and scale_b has {scale_b.shape}. They must be one value or "
                f"{(m, 1)}, with one value or {(1, n)}; or, for float8, the block scales {of_a} with {of_b}"
            )
        for slot, name in zip(slots, SCALES, strict=True):
            bound[slot] = bound_scale(name, views[name])
        matrices = Matrices(shapes.as_matrices(a), shapes.as_matrices(b), shapes.as_matrices(out))
        return GemmProblem(views, matrices, mode, bound=bound, scales=slots)

    def reference(self, call: Call[ScaledOptions, Tensor], arithmetic: Arithmetic) -> Mapping[str, Tensor]:
        tensors = call.tensors
        product = arithmetic.product(tensors["a"], tensors["b"], tensors["scale_a"], tensors["scale_b"])
        return {"out": product + tensors["bias"] if "bias" in tensors else product}

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        n, k = shapes.weight_shape(workload)
        a, b = View.dense((m, k), workload.dtype), shapes.example_b(workload)
        of_a, of_b = ((m, 1), (1, n)) if workload.scaling == "row" else block_shapes(a, b)
        out_dtype = workload.out_dtype or _DEFAULT_OUT
        tensors = {"a": a, "b": b, "scale_a": View.dense(of_a, "float32"), "scale_b": View.dense(of_b, "float32")}
        if workload.bias:
            tensors["bias"] = View.dense((n,), out_dtype)
        return Example(tensors | {"out_dtype": out_dtype, "fast_accumulate": workload.fast_accumulate})

    def workload(self, views: Mapping[str, View], options: ScaledOptions) -> tuple[Workload, int]:
        out = views["out"]
        workload = shapes.workload_for(self.name, views["a"], views["b"])._replace(
            out_dtype=None if out.dtype == _DEFAULT_OUT else out.dtype,
            bias="bias" in views,
            scaling="row" if _has_line_scales(views) else "block",
            fast_accumulate=bool(options.fast_accumulate),
        )
        return workload, out.shape[0]


def _has_line_scales(views: Mapping[str, View]) -> bool:
    """Whether each scale is one value, or one for each row of A or column of B. The epilogue applies those."""
    m, n = views["out"].shape
    of_a, of_b = views["scale_a"].shape, views["scale_b"].shape
    return (prod(of_a) == 1 or of_a == (m, 1)) and (prod(of_b) == 1 or of_b == (1, n))


SCALED_GEMM = ScaledGemm()
