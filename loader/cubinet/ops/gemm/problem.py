"""A batched matrix product with an epilogue: what every GEMM call comes down to."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOAT8, FLOATS, INT8, ITEMSIZE, default_accumulator, product_dtype
from cubinet.format.schema import Artifact, Graph, group_name, partial_counts
from cubinet.format.view import MAX_ALIGNMENT, Access, View
from cubinet.ops.gemm.ranker import GemmRanker
from cubinet.selection.device import Device
from cubinet.selection.problem import Arguments, Choice, Problem, Ranker, Repack

MAX_EXTENT = 2**31 - 2**16  # leaves room for a cluster of tiles past the edge
_LEAST_MAX_K = 2**15
MAX_RESULT = 2**38  # keeps the count of the smallest tiles in 31 bits
# With their switches off these built-ins change nothing, so each can stand in for one that does less.
LINEAR_EPILOGUES = {
    "none": set(),
    "bias": {"bias"},
    "activation": {"activation"},
    "residual": {"residual"},
    "linear": {"bias", "activation", "residual"},
}
_BUILT_IN = (*LINEAR_EPILOGUES, "alpha_beta", "scaled", "gated")
_GATE_BLOCK = 8  # the fastest gated artifacts need a multiple of this many columns


class Bound(NamedTuple):
    """A tensor that goes by its address: its position among the call's, and its strides."""

    position: int
    strides: tuple[int, ...]


class Mode(NamedTuple):
    """What a GEMM asks for besides its tensors."""

    epilogues: tuple[str, ...]  # any of these will do, the closest first
    accumulator: str | None = None  # None is the accurate one
    precision: str = "full"  # the lowest allowed
    block_scaled: bool = False
    grouped: bool = False


class Traits(NamedTuple):
    """All that decides whether an artifact accepts a GEMM."""

    a: Access
    b: Access
    out: Access
    mode: Mode
    k_ceiling: int  # the next power of two, where an artifact might have a limit below it


class GemmProblem(Problem):
    """`a`, `b` and `out` are (L, M, K), (L, K, N) and (L, M, N).

    With a gate, `out` has N / 2 columns. With groups, L is 1 except for `b`, which has a matrix for each.
    """

    op = "gemm"
    traits: Traits
    graph: Graph | None = None  # of an epilogue that the call names

    def __init__(self, views: Sequence[View | None], names: Sequence[str]) -> None:
        self.views, self.names = list(views), names
        self.bound: dict[str, Bound] = {}  # the epilogue's tensors
        self.extras: list[Bound] = []  # offsets and block scales
        self.picked: Mapping[str, str] = {}

    def define(self, a: View, b: View, out: View, mode: Mode) -> None:
        (self.batches, self.m, self.k), self.n = a.shape, b.shape[2]
        self.a, self.b, self.out, self.is_empty, self._given_k = a, b, out, 0 in out.shape, self.k
        if max(*a.shape, *b.shape) > MAX_EXTENT or self.batches * (self.m + 7) * (self.n + 7) > MAX_RESULT:
            limits = f"{MAX_EXTENT} for an extent and {MAX_RESULT} results"
            raise ArgumentError(f"the {self} is too large: the limits are {limits}")
        self.group = group_name("gemm", a.dtype, out.dtype)
        inputs = self._replace_with_zeros() if self.k == 0 else (Access.of(a), Access.of(b))
        self.traits = Traits(
            inputs[0], inputs[1], Access.of(out), mode, max(_LEAST_MAX_K, 1 << (self.k - 1).bit_length())
        )

    def _replace_with_zeros(self) -> list[Access]:
        """With K = 0, one line of zeros, repeated, gives the same sums, and the epilogue runs as always."""
        self.k = MAX_ALIGNMENT
        self.a = View((self.batches, self.m, self.k), (0, 0, 0), self.a.dtype)
        self.b = View((self.b.shape[0], self.k, self.n), (0, 0, 0), self.b.dtype)
        scales = [i for i, bound in enumerate(self.extras) if len(bound.strides) == 3]
        for i in scales:
            self.extras[i] = self.extras[i]._replace(strides=(0, 0, 0))
        zeros = Repack((max(self.m, self.n, self.k),), None, (1,))
        self.repacked = self.repacked | dict.fromkeys([1, 2, *(self.extras[i].position for i in scales)], zeros)
        return [Access.of(view)._replace(row=MAX_ALIGNMENT, column=MAX_ALIGNMENT) for view in (self.a, self.b)]

    def __str__(self) -> str:
        batch = f"{self.batches} × " if self.batches != 1 else ""
        return f"gemm of {batch}M={self.m} N={self.n} K={self._given_k} in {self.a.dtype}"

    def refusals(self, artifact: Artifact) -> list[str]:
        mode, accurate = self.traits.mode, default_accumulator(self.a.dtype)
        reasons = [getattr(self.traits, name).refusal(name, artifact.operands[name]) for name in ("a", "b", "out")]
        if artifact.accumulator not in (mode.accumulator, accurate):
            reasons.append(f"it accumulates in {artifact.accumulator}, and the call needs {accurate}")
        if artifact.precision not in ("full", mode.precision):
            reasons.append(f"it has the lower precision {artifact.precision!r}, which the call did not allow")
        if (name := artifact.epilogue.name if artifact.epilogue else "none") not in mode.epilogues:
            reasons.append(f"its epilogue is {name!r}, and the call needs {mode.epilogues[0]!r}")
        if artifact.max_k is not None and artifact.max_k < self.traits.k_ceiling:
            reasons.append(f"it needs K to be at most {artifact.max_k}")
        if artifact.block_scaled != mode.block_scaled:
            reasons.append("it needs block scales" if artifact.block_scaled else "it takes no block scales")
        if artifact.grouped != mode.grouped:
            reasons.append("it needs groups" if artifact.grouped else "it takes no groups")
        return [reason for reason in reasons if reason]

    def ranker(self, artifacts: Sequence[Artifact], device: Device, *, batch_invariant: bool) -> Ranker:
        return GemmRanker(artifacts, device, self.traits, batch_invariant=batch_invariant)

    @property
    def tuning_key(self) -> str:
        """All that its speed depends on, but M."""
        a, b, out, mode, _ = self.traits
        count = f"{self.b.shape[0]}x" if self.b.shape[0] != 1 else ""
        layouts = "rc"[not a.row] + "rc"[b.column > 0] + "rc"[not out.row]
        flags = mode.accumulator, mode.precision != "full" and mode.precision, mode.block_scaled and "block"
        rest = " ".join([flag for flag in (mode.epilogues[0], *flags, mode.grouped and "grouped") if flag])
        return f"{count}{self.n}x{self.k} {a.dtype} {out.dtype} {layouts} {rest}"

    def arguments(self, choice: Choice) -> Arguments:
        artifact, integers, workspace = choice.artifact, list(choice.schedule), 0
        addresses: list[int | None] = [0, 1, 2]
        for extra in self.extras:
            addresses.append(extra.position)
            integers += extra.strides
        if graph := artifact.epilogue:
            for port in graph.tensors:
                position, strides = self.bound.get(port.name, (None, (0, 0, 0)))
                addresses.append(position)
                integers += strides
                if port.reduce:
                    kept, parts = partial_counts(port, artifact.design, *self.out.shape[1:])
                    workspace += 4 * self.batches * kept * parts
            integers += [port.options.index(self.picked.get(port.name, port.options[0])) for port in graph.choices]
        tensors = [getattr(self, name).declared_as(artifact.operands[name].layout) for name in ("a", "b", "out")]
        return Arguments(tensors, integers, addresses, workspace)

    def alternative(self) -> tuple[Problem, float] | None:
        """Tensor cores are fed fastest from aligned lines along K, so a copy can pay for itself many times."""
        is_awkward = self.traits.a.row < MAX_ALIGNMENT, self.traits.b.column < MAX_ALIGNMENT
        if not any(is_awkward) or self.repacked:
            return None
        other, matrices, moved = copy.copy(self), [self.a, self.b], 0
        other.repacked = {}
        for side, (shape, strides, dtype, _) in enumerate(matrices):
            if is_awkward[side]:
                step, rows = MAX_ALIGNMENT // ITEMSIZE[dtype], shape[1 + side]
                line, batches = -(-self.k // step) * step, shape[0] if strides[0] else 1
                packed = (rows * line if strides[0] else 0, *((1, line) if side else (line, 1)))
                other.repacked[1 + side] = Repack((batches, *shape[1:]), strides, packed)
                matrices[side] = View.of(shape, packed, dtype)
                moved += 2 * batches * rows * line * ITEMSIZE[dtype]
        other.define(matrices[0], matrices[1], self.out, self.traits.mode)
        return other, moved

    def obstacle(self, arch: str) -> str | None:
        a, b, mode = self.traits.a, self.traits.b, self.traits.mode
        if a.dtype not in FLOAT8 and not mode.grouped:
            return None
        if arch != "sm_90a":
            return "float8 and grouped GEMMs need sm_90"
        if a.dtype in FLOAT8 and min(a.row, b.column) < MAX_ALIGNMENT:
            return "float8 needs a row-major and b column-major, both aligned to 16 bytes"
        if min(max(a.row, a.column), max(b.row, b.column)) < MAX_ALIGNMENT:
            return "groups need a and b row- or column-major, and aligned to 16 bytes"
        return None

    def manifest_entry(self) -> dict[str, Any]:
        a, b, out, mode, _ = self.traits
        entry: dict[str, Any] = {"dtype": a.dtype}
        is_gated = self.out.shape[2] != self.n
        if is_gated:
            b = b._replace(row=0)  # no family gates a row-major B
        alignments = []
        for name, access, usual in (("a", a, "row"), ("b", b, "column"), ("out", out, "row")):
            layout = entry[f"{name}_layout"] = max((usual, "row", "column", "any"), key=access._asdict().__getitem__)
            alignments.append(getattr(access, layout))
        # Accesses of two bytes cannot stop at an odd edge; those of one element always can.
        alignment = min(alignments[:2]) if min(alignments[:2]) > 2 else ITEMSIZE[a.dtype]
        line = out.multiple[entry["out_layout"] != "column"] * ITEMSIZE[out.dtype]
        if is_gated and out.multiple[1] < _GATE_BLOCK:
            line = ITEMSIZE[out.dtype]
        epilogue = mode.epilogues[0]
        if epilogue == "none" and a.dtype in INT8 and out.dtype in FLOATS:
            epilogue = "bias"  # integer sums become floats only in an epilogue
        elif epilogue not in _BUILT_IN:
            epilogue = f"FILE.py:{epilogue}"
        scaling = "block" if mode.block_scaled else "row" if mode.epilogues == ("scaled",) else "none"
        keys = {
            "b_dtype": (b.dtype, a.dtype),
            "out_dtype": (out.dtype, product_dtype(a.dtype)),
            "accumulator": (mode.accumulator, None),
            "precision": (mode.precision, "full"),
            "alignment": (alignment, MAX_ALIGNMENT),
            "out_alignment": (min(alignments[2], line, MAX_ALIGNMENT), MAX_ALIGNMENT),
            "epilogue": (epilogue if scaling == "none" else "none", "none"),
            "scaling": (scaling, "none"),
            "grouped": (mode.grouped, False),
        }
        return entry | {key: value for key, (value, default) in keys.items() if value != default}
