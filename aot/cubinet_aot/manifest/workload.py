"""A manifest's `[[workload]]` entries: the calls that a bundle is tuned for and checked against."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOAT8, FLOATS
from cubinet.format.schema import SCALE_BLOCK
from cubinet.format.view import View
from cubinet.ops.gemm.problem import MAX_EXTENT, GemmProblem
from cubinet.ops.gemm.spec import ACTIVATIONS
from cubinet.ops.methods import DESCRIBERS, Recorder
from cubinet_aot.errors import ManifestError
from cubinet_aot.families.values import BadValue, Parser, extents, flag, number, parser, word
from cubinet_aot.manifest.file import MAX_VARIANTS, read_toml, tables, values_of

# Where a range of M is timed: at each size of tile, then at each half octave.
_SAMPLES = (8, 16, 32, 64, 96, *(base << shift for shift in range(10) for base in (128, 192)))


class Case(NamedTuple):
    """One call. `n` counts the weight's rows, so with a gate it is twice the result's width."""

    name: str
    shape: tuple[int, int]
    m: int
    dtype: str = "bfloat16"
    op: str = "linear"
    bias: bool = False
    activation: str = "none"
    scaling: str = "row"
    fast_accumulate: bool = False
    b_layout: str = "column"  # weights stored (N, K), as in torch.nn.Linear; "row" is (K, N)

    def arguments(self) -> tuple[list[View | None], dict[str, Any]]:
        """For the operation's method, with a view in place of each tensor."""
        (n, k), m = self.shape, self.m
        x, activation = View.dense((m, k), self.dtype), None if self.activation == "none" else self.activation
        strides = (k, 1) if self.b_layout == "column" else (1, n)
        weight = View.of((n, k), strides, self.dtype)
        if self.op == "gated_linear":
            return [x, weight], {"activation": activation or "silu"}
        bias = View.dense((n,), self.dtype if self.op == "linear" else "bfloat16") if self.bias else None
        if self.op == "linear":
            return [x, weight, bias], {"activation": activation}
        blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
        shapes = ((m, 1), (1, n)) if self.scaling == "row" else ((m, blocks[0]), blocks)
        scales = [View.dense(shape, "float32") for shape in shapes]
        return [x, View.of((k, n), strides[::-1], self.dtype), *scales, bias], {"fast_accumulate": self.fast_accumulate}

    def problem(self) -> GemmProblem:
        args, kwargs = self.arguments()
        call = getattr(Recorder(), self.op)(*args, **kwargs)
        return DESCRIBERS[self.op](call.tensors, call.options, {})  # type: ignore[return-value]


class Layer(NamedTuple):
    """A call at every M in `spans`, which are in order and apart. `case` has the largest."""

    case: Case
    spans: list[range]
    samples: list[int]  # where it is timed


def joined(spans: Iterable[range]) -> list[range]:
    """The same values of M in as few ranges as can be, in order."""
    found: list[range] = []
    for span in sorted(spans, key=lambda each: each.start):
        if found and span.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


_M = number(range(1, MAX_EXTENT + 1))
_ENDS = {"from": _M.schema, "to": _M.schema}


@parser(anyOf=[_M.schema, {"type": "object", "properties": _ENDS, "required": [*_ENDS], "additionalProperties": False}])
def _m_values(value: Any) -> range:
    if not isinstance(value, dict):
        if isinstance(value, str):
            raise BadValue(f"{value!r:.80} is neither a number nor a range, written {{ from = 1, to = 512 }}")
        return range(_M(value), value + 1)
    if value.keys() != _ENDS.keys() or _M(value["from"]) > _M(value["to"]):
        raise BadValue("a range is written { from = 1, to = 512 }, smallest first")
    return range(value["from"], value["to"] + 1)


REQUIRED = ("shape", "m")
KEYS: dict[str, Parser] = {
    "op": word("linear", "gated_linear", "scaled_gemm"),
    "dtype": word(*FLOATS, *FLOAT8, "int8"),
    "shape": extents((2,), "[4096, 1024] for N and K"),
    "m": _m_values,
    "bias": flag,
    "activation": word("none", *ACTIVATIONS),
    "scaling": word("row", "block"),
    "fast_accumulate": flag,
    "b_layout": word("row", "column"),
}


def layers(manifests: Sequence[Path]) -> list[Layer]:
    found, calls = list[Layer](), 0
    for path in manifests:
        for where, name, table in tables(read_toml(path), "workload", path):
            axes = {key: values_of(where, KEYS, key, value) for key, value in table.items()}
            if missing := [key for key in REQUIRED if key not in axes]:
                raise ManifestError(f"{where}: the key {missing[0]} is missing")
            given = axes.pop("m")
            spans, samples = joined(given), sorted({m for span in given for m in (*_SAMPLES, span[-1]) if m in span})
            calls += len(samples) * math.prod(map(len, axes.values()))
            if calls > MAX_VARIANTS:
                raise ManifestError(f"{where}: this takes the workloads past the limit of {MAX_VARIANTS} calls")
            for values in itertools.product(*axes.values()):
                case = Case(name, m=samples[-1], **dict(zip(axes, values, strict=True)))
                try:
                    case.problem()
                except ArgumentError as error:
                    raise ManifestError(f"{where}: {error}") from error
                found.append(Layer(case, spans, samples))
    return found


def cases(manifests: Sequence[Path]) -> list[Case]:
    """The calls to time."""
    return [layer.case._replace(m=m) for layer in layers(manifests) for m in layer.samples]
