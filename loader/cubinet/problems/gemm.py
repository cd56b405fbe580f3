"""A batched matrix product with an epilogue: what every GEMM call comes down to."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cubinet.device import Device
from cubinet.dtypes import ITEMSIZE, default_accumulator, product_dtype
from cubinet.errors import ArgumentError
from cubinet.problems import gemm_cost
from cubinet.problems.base import Arguments, Choice, Problem
from cubinet.problems.view import MAX_ALIGNMENT, Access, View
from cubinet.schema import Artifact, Operand, group_name, partial_counts

MAX_EXTENT = 2**31 - 2**16  # leaves room for a cluster of tiles past the edge
MAX_RESULT = 2**38  # keeps the count of the smallest tiles in 31 bits
# With their switches off these built-ins change nothing, so each can stand in for one that does less.
LINEAR_EPILOGUES = {
    "none": set(),
    "bias": {"bias"},
    "activation": {"activation"},
    "residual": {"residual"},
    "linear": {"bias", "activation", "residual"},
}


class Bound(NamedTuple):
    """An epilogue's tensor: its position among the call's, and its (batch, M, N) strides."""

    position: int
    strides: tuple[int, ...]


class Traits(NamedTuple):
    """All that decides whether an artifact accepts a GEMM."""

    a: Access
    b: Access
    out: Access
    accumulator: str
    precision: str  # the lowest allowed
    epilogues: tuple[str, ...]  # any of these will do, the closest first


class GemmProblem(Problem):
    """`a`, `b` and `out` are (L, M, K), (L, K, N) and (L, M, N); with a gate, `out` has N / 2 columns."""

    op = "gemm"
    traits: Traits

    def __init__(self, views: Sequence[View | None], names: Sequence[str]) -> None:
        self.views, self.names = list(views), names
        self.bound: dict[str, Bound] = {}
        self.picked: Mapping[str, str] = {}

    def define(
        self, a: View, b: View, out: View, epilogues: tuple[str, ...], accumulator: str | None, precision: str
    ) -> None:
        self.batches, self.m, self.k = a.shape
        self.n = b.shape[2]
        if max(*a.shape, self.n) > MAX_EXTENT or self.batches * (self.m + 7) * (self.n + 7) > MAX_RESULT:
            raise ArgumentError(
                f"{self} is too large: the limits are {MAX_EXTENT} an extent and {MAX_RESULT} results"
            )
        self.is_empty = 0 in out.shape
        if self.k == 0:
            # One column of zeros gives the same sums, and then the epilogue runs as always.
            zeros = View((max(self.m, self.n),), (1,), a.dtype)
            self.repacked = {**self.repacked, 1: zeros, 2: zeros._replace(dtype=b.dtype)}
            self.k, a, b = (
                1,
                View((self.batches, self.m, 1), (0, 0, 0), a.dtype),
                View((self.batches, 1, self.n), (0, 0, 0), b.dtype),
            )
            inputs = [
                Access(
                    view.dtype, MAX_ALIGNMENT, MAX_ALIGNMENT, MAX_ALIGNMENT, (MAX_ALIGNMENT, MAX_ALIGNMENT)
                )
                for view in (a, b)
            ]
        else:
            inputs = [Access.of(a), Access.of(b)]
        self.a, self.b, self.out = a, b, out
        self.group = group_name("gemm", a.dtype, out.dtype)
        accumulator = accumulator or default_accumulator(a.dtype)
        self.traits = Traits(inputs[0], inputs[1], Access.of(out), accumulator, precision, epilogues)

    def __str__(self) -> str:
        batch = f"{self.batches} × " if self.batches != 1 else ""
        return f"gemm of {batch}M={self.m} N={self.n} K={self.k} in {self.views[1].dtype}"  # type: ignore[union-attr]

    def refusals(self, artifact: Artifact) -> list[str]:
        traits, operands = self.traits, artifact.operands
        reasons = [getattr(traits, name).refusal(name, operands[name]) for name in ("a", "b", "out")]
        if artifact.accumulator not in (traits.accumulator, default_accumulator(traits.a.dtype)):
            reasons.append(
                f"it accumulates in {artifact.accumulator}, and the call asks for {traits.accumulator}"
            )
        if artifact.precision not in ("full", traits.precision):
            reasons.append(f"it has the lower precision {artifact.precision!r}, which the call did not allow")
        if (name := artifact.epilogue.name if artifact.epilogue else "none") not in traits.epilogues:
            reasons.append(f"its epilogue is {name!r}, and the call needs {traits.epilogues[0]!r}")
        return [reason for reason in reasons if reason]

    def choices(self, artifacts: Sequence[Artifact], device: Device, *, only_best: bool) -> list[Choice]:
        return gemm_cost.choices(self, artifacts, device, only_best=only_best)

    def arguments(self, choice: Choice) -> Arguments:
        artifact, integers, workspace = choice.artifact, list(choice.schedule), 0
        addresses: list[int | None] = [0, 1, 2]
        if graph := artifact.epilogue:
            for port in graph.tensors:
                position, strides = self.bound.get(port.name, (None, (0, 0, 0)))
                addresses.append(position)
                integers += strides
                if port.reduce:
                    kept, parts = partial_counts(port, artifact.design, *self.out.shape[1:])
                    workspace += 4 * self.batches * kept * parts
            integers += [
                port.options.index(self.picked.get(port.name, port.options[0])) for port in graph.choices
            ]
        tensors = [_as_declared(getattr(self, name), artifact.operands[name]) for name in ("a", "b", "out")]
        return Arguments(tensors, integers, addresses, workspace)

    def alternative(self) -> tuple[Problem, float] | None:
        """Tensor cores are fed fastest from aligned lines, so a copy can pay for itself many times."""
        awkward = [
            i for i in (1, 2) if max(self.traits[i - 1].row, self.traits[i - 1].column) < MAX_ALIGNMENT
        ]
        if not awkward or self.repacked:
            return None
        other, matrices, moved = copy.copy(self), {1: self.a, 2: self.b}, 0
        other.repacked = {}
        for i in awkward:
            other.repacked[i], matrices[i] = self._repack(i, matrices[i])
            moved += 2 * other.repacked[i].span
        other.define(
            matrices[1],
            matrices[2],
            self.out,
            self.traits.epilogues,
            self.traits.accumulator,
            self.traits.precision,
        )
        return other, moved

    def _repack(self, position: int, matrices: View) -> tuple[View, View]:
        """A padded copy of an input with K contiguous: as the caller shapes it, and as matrices."""
        given, step = self.views[position], MAX_ALIGNMENT // ITEMSIZE[matrices.dtype]
        assert given is not None
        line, rows = -(-self.k // step) * step, self.m if position == 1 else self.n
        batch = rows * line if len(given.shape) > 2 else 0
        if position == 1 or self.names[2] == "weight":
            packed = View.dense(given.shape, given.dtype, step)
        else:
            packed = View.of(given.shape, (batch, 1, line)[-len(given.shape) :], given.dtype)
        strides = (
            batch * (given.shape[0] > 1 or (position == 1 and len(given.shape) > 3)),
            *((line, 1) if position == 1 else (1, line)),
        )
        return packed, View.of(matrices.shape, strides, given.dtype)

    def manifest_entry(self) -> dict[str, Any]:
        traits = self.traits
        entry: dict[str, Any] = {"dtype": traits.a.dtype}
        alignments = {}
        for name, usual in (("a", "row"), ("b", "column"), ("out", "row")):
            access = getattr(traits, name)
            layout = max((usual, "row", "column"), key=lambda layout: getattr(access, layout))
            entry[f"{name}_layout"], alignments[name] = layout, getattr(access, layout) or access.any
        optional = {
            "b_dtype": (traits.b.dtype, traits.a.dtype),
            "out_dtype": (traits.out.dtype, product_dtype(traits.a.dtype)),
            "accumulator": (traits.accumulator, default_accumulator(traits.a.dtype)),
            "epilogue": (traits.epilogues[0], "none"),
        }
        entry |= {key: value for key, (value, default) in optional.items() if value != default}
        if min(alignments["a"], alignments["b"]) < MAX_ALIGNMENT:
            entry["alignment"] = ITEMSIZE[traits.a.dtype]
        elif (
            min(
                alignments["out"],
                traits.out.multiple[entry["out_layout"] == "row"] * ITEMSIZE[traits.out.dtype],
            )
            < MAX_ALIGNMENT
        ):
            entry["out_alignment"] = ITEMSIZE[traits.out.dtype]
        return entry


def _as_declared(matrices: View, operand: Operand) -> View:
    """With a unit stride where the layout has one, even if that axis has a single element."""
    batch, down, across = matrices.strides
    strides = (batch, 1 if operand.layout == "column" else down, 1 if operand.layout == "row" else across)
    return View(matrices.shape, strides, matrices.dtype)
