"""Random tensors on the GPU, and a workload's call set up for timing beside torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional

from cubinet.format.dtypes import FLOAT8, INT8
from cubinet.format.view import View
from cubinet.torch.reference import ACTIVATIONS
from cubinet_aot.manifest.workload import Case
from cubinet_aot.tune.timing import copies_for, launches_for

Contender = Callable[[int], Any]


def random(shape: Sequence[int], dtype: str) -> torch.Tensor:
    if dtype in INT8:
        return torch.randint(0, 256, tuple(shape), dtype=torch.uint8, device="cuda").view(getattr(torch, dtype))
    drawn = torch.bfloat16 if dtype in FLOAT8 else getattr(torch, dtype)
    return torch.randn(tuple(shape), dtype=drawn, device="cuda").to(getattr(torch, dtype))


def _like(view: View, copies: int = 1) -> list[torch.Tensor]:
    count = view.span // getattr(torch, view.dtype).itemsize
    memory = random((copies, -(-count // 256) * 256), view.dtype)
    is_dense = view == View.dense(view.shape, view.dtype)
    strides = View.dense_strides(view.shape) if is_dense else view.strides
    return [each.as_strided(view.shape, strides) for each in memory]


class Trial:
    """A case's tensors, with enough copies of the weights that each launch finds its own cold."""

    def __init__(self, case: Case) -> None:
        views, self.options = case.arguments()
        problem, (n, k), weights = case.problem(), case.shape, views[1]
        assert weights
        self.case, self.launches = case, launches_for(3 + max(weights.span / 3e6, case.m * n * k / 3.5e8))
        self.weights = _like(weights, copies_for(weights.span, self.launches))
        self._tensors: list[Any] = [view and view is not weights and _like(view)[0] for view in views]
        self.out = torch.empty(problem.out.shape[1:], dtype=getattr(torch, problem.out.dtype), device="cuda")

    def arguments(self, launch: int) -> list[Any]:
        return [self._tensors[0], self.weights[launch % len(self.weights)], *self._tensors[2:]]

    def rows(self, rows: torch.Tensor) -> list[Any]:
        """The first launch's arguments, for only these rows of the result."""
        x, weight, *others = self.arguments(0)
        if self.case.op == "scaled_gemm":
            return [x.view(torch.uint8)[rows].view(x.dtype), weight, others[0][rows], *others[1:]]
        return [x[rows], weight, *others]

    def with_weights(self, function: Callable[[torch.Tensor], Any], launch: int) -> Any:
        return function(self.arguments(launch)[1])

    def contender(self, function: Callable[..., Any]) -> Contender:
        """`function` has the signature of the case's operation."""
        return lambda launch: function(*self.arguments(launch), out=self.out, **self.options)

    def peers(self) -> list[Contender]:
        """The same call in eager torch, if it has one."""
        peer = getattr(self, f"_{self.case.op}")
        with suppress(RuntimeError, ValueError):
            peer(*self.arguments(0), **self.options)
            return [lambda launch: peer(*self.arguments(launch), **self.options)]
        return []

    def _linear(self, x: Any, weight: Any, bias: Any, activation: str | None) -> Any:
        return ACTIVATIONS[activation](functional.linear(x, weight, bias))

    def _gated_linear(self, x: Any, weight: Any, activation: str) -> Any:
        gate, up = functional.linear(x, weight).chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def _scaled_gemm(self, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, fast_accumulate: bool) -> Any:
        if a.dtype == torch.int8:
            return torch._int_mm(a, b)
        if self.case.scaling == "block":
            # Torch takes A's block scales column-major and B's too; only the time matters here.
            scale_a, scale_b = (each.as_strided(each.shape, (1, each.shape[0])) for each in (scale_a, scale_b))
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=self.out.dtype, use_fast_accum=fast_accumulate)
