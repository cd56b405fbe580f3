"""`gemm`: a product of matrices or of batches of them, with any epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.abi import port_slot
from cubinet.format.dtypes import default_accumulator, product_dtype
from cubinet.format.schema import Graph, Port, port_dtype
from cubinet.format.view import View
from cubinet.ops.gemm import ports, shapes
from cubinet.ops.gemm.ports import Passed, tensor_name
from cubinet.ops.gemm.problem import Bound, GemmProblem, Matrices
from cubinet.ops.gemm.traits import LINEAR_EPILOGUES, Mode, linear_epilogues
from cubinet.ops.spec import (
    OUT,
    Arithmetic,
    Call,
    Definitions,
    Example,
    Given,
    Number,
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


class GemmOptions(NamedTuple):
    out_dtype: str | None
    accumulator: str | None
    tf32: bool
    epilogue: str
    graph: Graph | None
    passed: Mapping[str, Passed]  # in the order of the call's further tensors, and of its scalars

    @property
    def is_gated(self) -> bool:
        return self.graph is not None and self.graph.gated

    @property
    def tensor_ports(self) -> list[Port]:
        """Those that the call fills, in its order."""
        by_name = {port.name: port for port in self.graph.tensors} if self.graph else {}
        return [by_name[name] for name in self.passed if name in by_name]

    @property
    def picked(self) -> dict[str, str]:
        return {each.name: each.choice for each in self.passed.values() if each.kind == "choice"}


class Gemm(Spec[GemmOptions]):
    name = "gemm"
    kind = "gemm"
    operands = (OUT, Operand("a"), Operand("b", is_weight=True))
    keyed_by = (1, 2)

    def options(self, given: Given, definitions: Definitions) -> GemmOptions:
        out_dtype, accumulator, tf32, epilogue, *operands = given
        epilogue = epilogue or "none"
        graph = ports.graph_named(epilogue, definitions.epilogues)
        passed = {each.name: each for each in map(Passed._make, operands)}
        ports.check_passed(epilogue, graph, passed)
        return GemmOptions(optional_dtype(out_dtype), optional_dtype(accumulator), tf32, epilogue, graph, passed)

    def operands_of(self, options: GemmOptions) -> Sequence[Operand]:
        further = [Operand(tensor_name(port.name), written=port.source is not None) for port in options.tensor_ports]
        return (*self.operands, *further)

    def spelled(self, options: GemmOptions) -> str:
        return repr(options._replace(graph=None))  # the epilogue's name stands for it

    def result(self, views: Mapping[str, View], options: GemmOptions) -> Result:
        a, b = views["a"], views["b"]
        a_batch, b_batch = a.shape[:-2], b.shape[:-2]
        batch = b_batch if b_batch and a_batch in ((), (1,)) else a_batch
        width = b.shape[-1] // 2 if options.is_gated else b.shape[-1]
        return Result((*batch, a.shape[-2], width), asked_dtype(views, options.out_dtype, product_dtype(a.dtype)))

    def problem(self, views: Mapping[str, View], options: GemmOptions) -> GemmProblem:
        self._check_inputs(views, options)
        views = self.with_out(views, options)
        a, b, out = views["a"], views["b"], views["out"]
        shapes.check_dtypes(views, "a", "b", out.dtype)

        bound, may_be_out, zeroed = {}, [], []
        for port in options.tensor_ports:
            name = tensor_name(port.name)
            check_dtype(views[name], port.name, port_dtype(port, a.dtype, out.dtype))
            bound[port_slot(port.name)] = Bound(name, ports.port_strides(port, views[name], out.shape))
            if port.source is None:
                may_be_out.append(name)
            elif port.reduce and 0 in out.shape and 0 not in views[name].shape:
                if port.reduce != "sum":
                    raise ArgumentError(f"{port.name} is the {port.reduce} of no elements")
                zeroed.append(name)

        batches = out.shape[0] if len(out.shape) == 3 else 1
        matrices = Matrices(*(shapes.as_matrices(view, batches) for view in (a, b, out)))
        if batches > 1 and matrices.b.strides[0] == 0:
            matrices, bound = _stacked(matrices, bound, options.tensor_ports) or (matrices, bound)
        epilogues = linear_epilogues(*options.passed) if options.epilogue in LINEAR_EPILOGUES else (options.epilogue,)
        mode = Mode(epilogues, options.accumulator, "tf32" if options.tf32 and a.dtype == "float32" else "full")
        problem = GemmProblem(views, matrices, mode, bound=bound, picked=options.picked)
        problem.may_be_out, problem.zeroed = may_be_out, zeroed
        return problem

    def _check_inputs(self, views: Mapping[str, View], options: GemmOptions) -> None:
        a, b = views["a"], views["b"]
        for name, view in (("a", a), ("b", b)):
            if len(view.shape) not in (2, 3):
                raise ArgumentError(f"{name} must be a tensor of 2 or 3 dimensions, not {view.shape}")
        batch_sizes = {*a.shape[:-2], *b.shape[:-2]} - {1}
        if a.shape[-1] != b.shape[-2] or len(batch_sizes) > 1:
            raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}, which cannot be multiplied")
        is_half = options.accumulator == a.dtype == "float16"
        if options.accumulator not in (None, default_accumulator(a.dtype)) and not is_half:
            raise ArgumentError(f"{a.dtype} cannot be accumulated in {options.accumulator}")
        if options.is_gated:
            shapes.check_halves(b.shape[-1], "b's columns")

    def reference(self, call: Call[GemmOptions, Tensor], arithmetic: Arithmetic) -> Mapping[str, Tensor]:
        options, tensors = call.options, call.tensors
        product = arithmetic.product(tensors["a"], tensors["b"], tf32=options.tf32)
        if options.graph is None:
            return {"out": product}
        numbers = [each.name for each in options.passed.values() if each.kind == "number"]
        operands: dict[str, Tensor | Number | str] = dict(zip(numbers, call.scalars, strict=True))
        operands |= options.picked
        operands |= {port.name: tensors[tensor_name(port.name)] for port in options.tensor_ports}
        outputs = arithmetic.epilogue(options.graph, product, operands)
        return {tensor_name(name): values for name, values in outputs.items()}

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        n, k = shapes.weight_shape(workload)
        graph = ports.graph_named(workload.epilogue, definitions.epilogues)
        out_dtype = workload.out_dtype or product_dtype(workload.dtype)
        result = (m, n // 2 if graph and graph.gated else n)
        operands: dict[str, object] = {}
        for port in graph.ports if graph else ():
            if workload.epilogue in LINEAR_EPILOGUES and port.name not in LINEAR_EPILOGUES[workload.epilogue]:
                continue  # of a graph that stands in for one that does less
            if port.kind == "scalar":
                operands[port.name] = 1.0
            elif port.kind == "choice":
                operands[port.name] = workload.activation if workload.activation in port.options else port.options[0]
            else:
                dtype = port_dtype(port, workload.dtype, out_dtype)
                operands[port.name] = View.dense(ports.port_shape(port, result), dtype)
        tensors = {"a": View.dense((m, k), workload.dtype), "b": shapes.example_b(workload)}
        options = {"out_dtype": out_dtype, "tf32": workload.tf32, "epilogue": workload.epilogue, "operands": operands}
        return Example(tensors | options)

    def workload(self, views: Mapping[str, View], options: GemmOptions) -> tuple[Workload, int]:
        a, out = views["a"], views["out"]
        workload = shapes.workload_for(self.name, a, views["b"])
        out_dtype = None if out.dtype == product_dtype(a.dtype) else out.dtype
        return workload._replace(out_dtype=out_dtype, tf32=bool(options.tf32), epilogue=options.epilogue), a.shape[-2]


def _stacked(
    matrices: Matrices, bound: Mapping[str, Bound], tensor_ports: Sequence[Port]
) -> tuple[Matrices, dict[str, Bound]] | None:
    """Batches that share B as one tall product, which fills tiles better, if their strides allow it."""
    a, b, out = matrices
    strides = {"a": a.strides, "out": out.strides} | {slot: each.strides for slot, each in bound.items()}
    folded = shapes.fold(a.shape[:2], strides)
    assert folded is not None
    a_strides, out_strides = folded.strides["a"], folded.strides["out"]
    would_lose_its_layout = a.shape[1] == 1 and 1 not in (a_strides[2], out_strides[2])
    if folded.batches > 1 or folded.rows == 1 or would_lose_its_layout:
        return None
    for port in tensor_ports:
        # A row or a scalar is the same all down M, so one that differs by batch cannot be stacked.
        differs_by_batch = folded.strides[port_slot(port.name)][1] and not ports.VARIES[port.kind].along_m
        if port.reduce or differs_by_batch:
            return None
    tall = Matrices(
        a._replace(shape=(1, folded.rows, a.shape[2]), strides=a_strides),
        b._replace(shape=(1, *b.shape[1:])),
        out._replace(shape=(1, folded.rows, out.shape[2]), strides=out_strides),
    )
    return tall, {slot: each._replace(strides=folded.strides[slot]) for slot, each in bound.items()}


GEMM = Gemm()
