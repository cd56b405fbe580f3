"""`gated_linear`: the first layer of a gated MLP, with its two halves joined in the epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import product_dtype
from cubinet.format.view import View
from cubinet.ops.gemm.problem import GemmProblem
from cubinet.ops.gemm.shapes import check_halves
from cubinet.ops.gemm.traits import Mode
from cubinet.ops.linear.layer import check_layer, example_layer, layer_problem, layer_workload
from cubinet.ops.spec import OUT, Arithmetic, Call, Definitions, Example, Given, Operand, Result, Spec, asked_dtype
from cubinet.ops.workload import Activation, Workload

if TYPE_CHECKING:
    from torch import Tensor

GATES = ("silu", "gelu_tanh")
_MODE = Mode(epilogues=("gated",))


class GatedOptions(NamedTuple):
    activation: Activation


class GatedLinear(Spec[GatedOptions]):
    name = "gated_linear"
    kind = "gemm"
    operands = (OUT, Operand("x", by_row=True), Operand("weight", is_weight=True))
    keyed_by = (1, 2)

    def options(self, given: Given, definitions: Definitions) -> GatedOptions:
        options = GatedOptions(*given)
        if options.activation not in GATES:
            raise ArgumentError(f"activation must be one of {', '.join(GATES)}, not {options.activation!r}")
        return options

    def result(self, views: Mapping[str, View], options: GatedOptions) -> Result:
        x, weight = views["x"], views["weight"]
        return Result((*x.shape[:-1], weight.shape[0] // 2), asked_dtype(views, None, product_dtype(x.dtype)))

    def problem(self, views: Mapping[str, View], options: GatedOptions) -> GemmProblem:
        check_layer(views)
        check_halves(views["weight"].shape[0], "weight's rows")
        return layer_problem(self.with_out(views, options), _MODE, options.activation)

    def reference(self, call: Call[GatedOptions, Tensor], arithmetic: Arithmetic) -> Mapping[str, Tensor]:
        gate, up = arithmetic.product(call.tensors["x"], call.tensors["weight"].T).tensor_split(2, -1)
        return {"out": arithmetic.activated(gate, call.options.activation) * up}

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        activation = "silu" if workload.activation == "none" else workload.activation
        return Example(example_layer(workload, m) | {"activation": activation})

    def workload(self, views: Mapping[str, View], options: GatedOptions) -> tuple[Workload, int]:
        workload, m = layer_workload(self.name, views)
        return workload._replace(activation=options.activation), m


GATED_LINEAR = GatedLinear()
