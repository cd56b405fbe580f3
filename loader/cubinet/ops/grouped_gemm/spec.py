"""`grouped_gemm`: runs of rows that each take a matrix of their own, as the experts of a mixture do."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOAT8, product_dtype
from cubinet.format.view import View
from cubinet.ops.gemm import shapes
from cubinet.ops.gemm.problem import Bound, GemmProblem, Matrices
from cubinet.ops.gemm.scales import SCALES, block_shapes, bound_scale, given_scales
from cubinet.ops.gemm.traits import Mode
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
)
from cubinet.ops.workload import Workload

if TYPE_CHECKING:
    from torch import Tensor

MAX_GROUPS = 2**16
_DTYPES = ("bfloat16", "float16", *FLOAT8)


class GroupedGemm(Spec[None]):
    name = "grouped_gemm"
    kind = "gemm"
    operands = (
        OUT,
        Operand("a"),
        Operand("b", is_weight=True),
        Operand("offsets"),
        Operand("scale_a", optional=True),
        Operand("scale_b", optional=True),
    )
    keyed_by = (1, 2)

    def options(self, given: Given, definitions: Definitions) -> None:
        """It has none."""

    def result(self, views: Mapping[str, View], options: None) -> Result:
        a, b = views["a"], views["b"]
        return Result((a.shape[0], b.shape[-1]), asked_dtype(views, None, product_dtype(a.dtype)))

    def problem(self, views: Mapping[str, View], options: None) -> GemmProblem:
        a, b, offsets = views["a"], views["b"], views["offsets"]
        if (len(a.shape), len(b.shape)) != (2, 3) or a.shape[1] != b.shape[1]:
            raise ArgumentError(f"a must be (T, K) and b (E, K, N), not {a.shape} and {b.shape}")
        if a.dtype not in _DTYPES:
            raise ArgumentError(f"a is {a.dtype}; grouped_gemm takes {', '.join(_DTYPES)}")
        groups = b.shape[0]
        if offsets.shape != (groups,):
            raise ArgumentError(f"offsets must have shape {(groups,)}, one end for each group, not {offsets.shape}")
        if groups > MAX_GROUPS:
            raise ArgumentError(f"b has {groups} groups, and the limit is {MAX_GROUPS}")
        check_dtype(offsets, "offsets", "int32")
        views = self.with_out(views, options)
        shapes.check_dtypes(views, "a", "b", views["out"].dtype)

        scales = SCALES if a.dtype in FLOAT8 else ()
        if scales:
            scale_a, scale_b = given_scales(views)
            of_a, of_b = block_shapes(a, b)
            if (scale_a.shape, scale_b.shape) != (of_a, of_b):
                found = f"scale_a has shape {scale_a.shape} and scale_b has {scale_b.shape}"
                raise ArgumentError(f"{found}. They must be the block scales {of_a} with {of_b}")
        elif views.keys() & SCALES:
            raise ArgumentError(f"scales are for float8 inputs, and a is {a.dtype}")

        bound = {"offsets": Bound("offsets", offsets.strides)} | {
            name: bound_scale(name, views[name]) for name in scales
        }
        matrices = Matrices(shapes.as_matrices(a), b, shapes.as_matrices(views["out"]))
        mode = Mode(("none",), block_scaled=bool(scales), grouped=True)
        problem = GemmProblem(views, matrices, mode, bound=bound, scales=scales)
        if groups == 0:
            problem.is_empty, problem.zeroed = True, ("out",)
        return problem

    def reference(self, call: Call[None, Tensor], arithmetic: Arithmetic) -> Mapping[str, Tensor]:
        a, b = call.tensors["a"], call.tensors["b"]
        pieces, start = [], 0
        for group, end in enumerate(call.tensors["offsets"].tolist()):
            rows = slice(start, max(start, end))
            scales = (
                (call.tensors["scale_a"][rows], call.tensors["scale_b"][group]) if "scale_a" in call.tensors else ()
            )
            pieces.append(arithmetic.product(a[rows], b[group], *scales))
            start = rows.stop
        past_the_last = arithmetic.torch.zeros(len(a[start:]), b.shape[2], device=a.device)
        return {"out": arithmetic.torch.cat([*pieces, past_the_last])}

    def example(self, workload: Workload, m: int, definitions: Definitions) -> Example:
        n, k = shapes.weight_shape(workload)
        a, b = View.dense((m, k), workload.dtype), shapes.example_b(workload, workload.groups)
        keywords = {"a": a, "b": b, "offsets": View.dense((workload.groups,), "int32")}
        if workload.dtype in FLOAT8:
            of_a, of_b = block_shapes(a, b)
            keywords |= {"scale_a": View.dense(of_a, "float32"), "scale_b": View.dense(of_b, "float32")}
        if workload.out_dtype:
            keywords["out"] = View.dense((m, n), workload.out_dtype)
        return Example(keywords)

    def workload(self, views: Mapping[str, View], options: None) -> tuple[Workload, int]:
        a, b, out = views["a"], views["b"], views["out"]
        out_dtype = None if out.dtype == product_dtype(a.dtype) else out.dtype
        return shapes.workload_for(self.name, a, b)._replace(groups=b.shape[0], out_dtype=out_dtype), a.shape[0]

    def contents(self, views: Mapping[str, View]) -> Mapping[str, Sequence[int]]:
        """Each row goes to a group at random, as a well-balanced router sends it."""
        import random

        rows, groups = views["a"].shape[0], views["b"].shape[0]
        routed = sorted(random.Random(0).choices(range(groups), k=rows))
        return {"offsets": [bisect_right(routed, group) for group in range(groups)]}


GROUPED_GEMM = GroupedGemm()
