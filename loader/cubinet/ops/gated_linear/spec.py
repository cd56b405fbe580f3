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
from cubinet.ops.linear.layer import (
    check_layer,
    example_layer,
    layer_problem,
    layer_product,
    layer_workload,
    weight_rows,
)
from cubinet.ops.packed import Form, form_of
from cubinet.ops.spec import OUT, Arithmetic, Call, Definitions, Example, Given, Operand, Result, Spec, asked_dtype
from cubinet.ops.workload import Activation, Workload

if TYPE_CHECKING:
    from torch import Tensor

GATES = ("silu", "gelu_tanh")
_MODE = Mode(epilogues=("gated",))


class GatedOptions(NamedTuple):
    activation: Activation
    form: Form | None  # of a packed weight


class GatedLinear(Spec[GatedOptions]):
    name = "gated_linear"
    kind = "gemm"
    operands = (OUT, Operand("x", by_row=True), Operand("weight", is_weight=True))
    keyed_by = (1, 2)

    def options(self, given: Given, definitions: Definitions) -> GatedOptions:
        activation, form = given
        options = GatedOptions(activation, form and form_of(form))
        if options.activation not in GATES:
            raise ArgumentError(f"activation must be one of {', '.join(GATES)}, not {options.activation!r}")
        return options

    def result(self, views: Mapping[str, View], options: GatedOptions) -> Result:
        x, n = views["x"], weight_rows(views, options.form)
        return Result((*x.shape[:-1], n // 2), asked_dtype(views, None, product_dtype(x.dtype)))

    def problem(self, views: Mapping[str, View], options: GatedOptions) -> GemmProblem:
        check_layer(views, options.form)
        check_halves(weight_rows(views, options.form), "weight's rows")
        return layer_problem(self.with_out(views, options), _MODE, options.activation, options.form)

    def reference(self, call: Call[GatedOptions, Tensor], arithmetic: Arithmetic) -> Mapping[str, Tensor]:
        gate, up = layer_product(call, arithmetic, call.options.form).tensor_split(2, -1)
        return {"out": arithmetic.activated(gate, call.options.activation) * up}

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        activation = "silu" if workload.activation == "none" else workload.activation
        return Example(example_layer(workload, m, gated=True) | {"activation": activation})

    def workload(self, views: Mapping[str, View], options: GatedOptions) -> tuple[Workload, int]:
        workload, m = layer_workload(self.name, views, options.form)
        return workload._replace(activation=options.activation), m


GATED_LINEAR = GatedLinear()
