"""`x @ weight.T` over any leading axes, as a batched GEMM."""

from collections.abc import Mapping
from math import prod

from cubinet.errors import ArgumentError
from cubinet.format.abi import port_slot
from cubinet.format.dtypes import FLOATS
from cubinet.format.view import View
from cubinet.ops.gemm import shapes
from cubinet.ops.gemm.problem import Bound, GemmProblem, Matrices
from cubinet.ops.gemm.traits import Mode
from cubinet.ops.spec import check_dtype
from cubinet.ops.workload import Workload
from cubinet.selection.problem import Repack


def check_layer(views: Mapping[str, View]) -> None:
    x, weight = views["x"], views["weight"]
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ArgumentError(f"x must be (..., K) and weight (N, K), not {x.shape} and {weight.shape}")


def layer_problem(views: Mapping[str, View], mode: Mode, activation: str) -> GemmProblem:
    """`views` has out, x and weight, and may have bias and residual."""
    out, x, weight = views["out"], views["x"], views["weight"]
    shapes.check_dtypes(views, "x", "weight", out.dtype)
    leading, (n, k) = x.shape[:-1], weight.shape
    bound, repacked = {}, {}
    if bias := views.get("bias"):
        check_dtype(bias, "bias", x.dtype if x.dtype in FLOATS else out.dtype)
        bound[port_slot("bias")] = Bound("bias", (0, 0, *bias.broadcast((n,), "bias")))
    by_rows = {"out": out, "x": x}
    if residual := views.get("residual"):
        check_dtype(residual, "residual", out.dtype)
        by_rows["residual"] = residual._replace(shape=out.shape, strides=residual.broadcast(out.shape, "residual"))

    folded = shapes.fold(leading, {name: view.strides for name, view in by_rows.items()})
    if folded is None:
        # The leading axes do not make two runs, so the inputs are copied to rows that do.
        for name in ("x", "residual") if residual else ("x",):
            source = by_rows[name]
            by_rows[name] = View.aligned(source.shape, source.dtype, len(leading))
            repacked[name] = Repack(source, by_rows[name])
        folded = shapes.fold(leading, {name: view.strides for name, view in by_rows.items()})
    if folded is None:
        raise ArgumentError(
            f"out's leading axes must make at most two evenly strided runs; its strides are {out.strides}"
        )

    batches, m, strides = folded
    if residual:
        bound[port_slot("residual")] = Bound("residual", strides["residual"])
    matrices = Matrices(
        View((batches, m, k), strides["x"], x.dtype, by_rows["x"].alignment),
        shapes.as_matrices(weight.transposed(), batches),
        View((batches, m, out.shape[-1]), strides["out"], out.dtype, out.alignment),
    )
    picked = {"activation": activation}
    problem = GemmProblem(views, matrices, mode, inputs=("x", "weight"), bound=bound, picked=picked, repacked=repacked)
    problem.may_be_out = ("residual",)
    return problem


def example_layer(workload: Workload, m: int) -> dict[str, object]:
    weight = shapes.example_b(workload).transposed()
    return {"x": View.dense((m, weight.shape[1]), workload.dtype), "weight": weight}


def layer_workload(op: str, views: Mapping[str, View]) -> tuple[Workload, int]:
    return shapes.workload_for(op, views["x"], views["weight"].transposed()), prod(views["x"].shape[:-1])
