"""The operators that stand for Cubinet's calls in a compiled graph. The choice by shape is made inside them.

`kernels` names a loader or a plan, and `call` spells the operation and its options.
"""

import ast
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import dtype_name, product_dtype
from cubinet.ops.gemm.spec import graph_named
from cubinet.runtime.launcher import LAUNCHERS
from cubinet.selection.problem import GRAD_REFUSAL

_library = torch.library.Library("cubinet", "DEF")
_library.define(
    "call(str kernels, str call, Tensor?[] tensors, Scalar[] scalars) -> Tensor", tags=torch.Tag.needs_exact_strides
)
_library.define(
    "call_into(str kernels, str call, Tensor(a!)[] written, Tensor?[] tensors, Scalar[] scalars) -> ()",
    tags=torch.Tag.needs_exact_strides,
)


class Spelled(NamedTuple):
    op: str
    options: tuple[Any, ...]
    written: tuple[int, ...]  # positions among the tensors
    is_gated: bool


@cache
def _read(call: str) -> Spelled:
    return Spelled(*ast.literal_eval(call))


@torch.compiler.assume_constant_result
def spell(kernels: str, op: str, options: tuple[Any, ...]) -> tuple[str, tuple[int, ...]]:
    """The `call` argument, and the positions of the tensors that it writes."""
    catalog, written = LAUNCHERS[kernels].catalog, [0]
    graph = graph_named(options[3], catalog.epilogues) if op == "gemm" else None
    if graph:
        outputs = {port.name for port in graph.ports if port.source is not None}
        written += [position for name, position in options[4:] if name in outputs]
    elif op == "run":
        written = [i for i, parameter in enumerate(catalog.signature(options[0]).tensors) if parameter.written]
    options = tuple(dtype_name(each) if isinstance(each, torch.dtype) else each for each in options)
    return repr((op, options, tuple(written), op == "gated_linear" or bool(graph and graph.gated))), tuple(written)


def _new_result(op: str, options: tuple[Any, ...], is_gated: bool, tensors: Sequence[Any]) -> torch.Tensor:
    """The shape rules again, for extents that are symbols. A wrong call is refused when it runs."""
    if op == "run":
        return tensors[0].new_empty(tensors[0].shape)  # only an element-wise stand-in comes without its result
    first, second = tensors[1], tensors[-1 if op == "copy" else 2]
    asked = {"linear": options[-1:], "gated_linear": (), "grouped_gemm": ()}.get(op, options)
    default = {"copy": dtype_name(first.dtype), "scaled_gemm": "bfloat16"}.get(op) or product_dtype(
        dtype_name(first.dtype)
    )
    dtype = getattr(torch, asked[0] if asked and asked[0] else default)
    if op == "copy":
        return first.new_empty(first.shape, dtype=dtype)
    width = second.shape[0 if op.endswith("linear") else -1]
    rows = first.shape[:-1]
    if op == "gemm":
        rows = (*torch.broadcast_shapes(first.shape[:-2], second.shape[:-2]), first.shape[-2])
    return first.new_empty((*rows, width // 2 if is_gated else width), dtype=dtype)


def _fake_call(kernels: str, call: str, tensors: Sequence[Any], scalars: Sequence[Any]) -> torch.Tensor:
    op, options, _, is_gated = _read(call)
    return _new_result(op, options, is_gated, tensors)


def _call(kernels: str, call: str, tensors: list[Any], scalars: Sequence[Any]) -> torch.Tensor:
    op, options, *_ = _read(call)
    if op != "run":
        return LAUNCHERS[kernels].launch(op, tensors, options, scalars)
    out = _new_result(op, options, False, tensors)
    _call_into(kernels, call, [out], tensors, scalars)
    return out


def _call_into(kernels: str, call: str, outputs: Sequence[Any], tensors: list[Any], scalars: Sequence[Any]) -> None:
    op, options, written, _ = _read(call)
    for position, output in zip(written, outputs, strict=True):
        tensors[position] = output
    LAUNCHERS[kernels].launch(op, tensors, options, scalars)


_library.impl("call", _call, "CompositeExplicitAutograd")
_library.impl("call_into", _call_into, "CompositeExplicitAutograd")
torch.library.register_fake("cubinet::call", _fake_call, lib=_library)
torch.library.register_fake("cubinet::call_into", lambda *_: None, lib=_library)


def traced(kernels: str, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any]) -> Any:
    """What Dynamo traces in place of a launch."""
    tensors = list(tensors)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise ArgumentError(f"an operand {GRAD_REFUSAL}")
    call, written = spell(kernels, op, options)
    if tensors[0] is None:
        if len(written) == 1:
            return torch.ops.cubinet.call(kernels, call, tensors, list(scalars))
        tensors[0] = _result_of(call, tensors)
    inputs = [None if i in written else tensor for i, tensor in enumerate(tensors)]
    torch.ops.cubinet.call_into(kernels, call, [tensors[i] for i in written], inputs, list(scalars))
    return tensors[0]


@torch.compiler.allow_in_graph
def _result_of(call: str, tensors: Sequence[Any]) -> torch.Tensor:
    return _fake_call("", call, tensors, ())
