"""Each operation in plain torch. It serves misses where that is asked for, and is the reference in float64."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubinet.epilogue.operations import OPERATIONS
from cubinet.format.schema import SCALE_BLOCK, Graph
from cubinet.ops.copy.problem import CopyProblem
from cubinet.ops.gemm import spec as gemm_calls
from cubinet.ops.gemm.problem import LINEAR_EPILOGUES, GemmProblem

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys((None, "none"), lambda x: x),
    **{name: partial(OPERATIONS[name].reference, torch) for name in gemm_calls.ACTIVATIONS},
}


def scaled(matrix: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float64) -> Tensor:
    """`matrix` in `dtype`, times a scale that has one value, one for each line, or one for each block."""
    if scale is None:
        return matrix.to(dtype)
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, matrix.shape[axis]):
            scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, matrix.shape[axis])
    return matrix.to(dtype) * scale.to(dtype)


def evaluate(graph: Graph, product: Tensor, operands: Mapping[str, Any]) -> dict[str, Tensor]:
    """An epilogue's outputs by name, `out` among them, in the product's dtype. Reductions keep their batch axis."""
    values: list[Any] = []
    ports = {port.name: port for port in graph.ports}
    leaves = dict(zip(("gate", "up"), product.chunk(2, -1), strict=True)) if graph.gated else {"accum": product}
    shape = next(iter(leaves.values())).shape
    for node in graph.nodes:
        if node.op in ("input", "literal"):
            given = operands.get(node.text, 0.0) if node.op == "input" else float(node.text)
            values.append(given.to(product.dtype) if isinstance(given, Tensor) else product.new_full((), given))
        elif node.op == "switch":
            options = ports[node.text].options
            picked = options.index(operands.get(node.text, options[0])) if options else node.text in operands
            values.append(values[node.args[picked]])
        elif node.op in leaves:
            values.append(leaves[node.op])
        else:
            values.append(OPERATIONS[node.op].reference(torch, *(values[arg] for arg in node.args)))
    outputs = {"out": values[graph.result].expand(shape)}
    for port in graph.ports:
        if port.source is not None:
            value = values[port.source].expand(shape)
            if port.reduce:
                value = reduced(value, port.reduce, {"row": (-2,), "column": (-1,)}.get(port.kind, (-2, -1)))
            outputs[port.name] = value
    return outputs


def reduced(value: Tensor, how: str, axes: tuple[int, ...]) -> Tensor:
    return getattr(value, how if how == "sum" else f"a{how}")(axes, keepdim=True)


def _product(op: str, problem: GemmProblem, out: Tensor, a: Tensor, b: Tensor, named: Mapping[str, Any]) -> Tensor:
    scales = (named.get("scale_a"), named.get("scale_b")) if op != "gemm" else (None, None)
    if not a.is_floating_point():
        dtype = torch.float64  # holds integer sums exactly
    else:
        is_bare = problem.traits.mode.epilogues[0] == "none" and a.dtype == out.dtype
        dtype = a.dtype if is_bare else torch.float32
    a, b = scaled(a, scales[0], dtype), scaled(b, scales[1], dtype)
    if op != "grouped_gemm":
        return a @ b
    product, start = a.new_zeros(out.shape), 0
    for group, end in enumerate(named["offsets"].tolist()):
        rows = slice(start, start := max(start, end))
        product[rows] = a[rows] @ b[group]
    return product


def _gemm(op: str, problem: GemmProblem, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
    # The first three go by position: an epilogue's operand may have any name, theirs too.
    (out, a, b, *others), graph = tensors, problem.graph
    named = {name: tensor for name, tensor in zip(problem.names[3:], others, strict=False) if tensor is not None}
    named |= zip((port.name for port in graph.scalars) if graph else (), scalars, strict=True)
    product = _product(op, problem, out, a, b.T if op.endswith("linear") else b, named)
    activation = ACTIVATIONS.get(problem.picked.get("activation"), ACTIVATIONS[None])
    if op == "gated_linear":
        gate, up = product.chunk(2, -1)
        product = activation(gate) * up
    elif graph is None or graph.name in LINEAR_EPILOGUES:
        product = activation(product + named["bias"] if "bias" in named else product)
        product = product + named["residual"] if "residual" in named else product
    else:
        outputs = {
            name: value.clone() for name, value in evaluate(graph, product, named | dict(problem.picked)).items()
        }
        for port in graph.tensors:
            if port.source is not None:
                value, target = outputs[port.name], named[port.name]
                if port.reduce and value.numel() > target.numel():
                    value = reduced(value, port.reduce, (0,))
                target.copy_(value.reshape(target.shape))
        product = outputs["out"]
    if out.is_floating_point():
        out.copy_(product)
    else:
        out.view(torch.int32).copy_(product.long())


def _copy(problem: CopyProblem, out: Tensor, src: Tensor) -> None:
    bits = out.view(getattr(torch, f"int{8 * out.element_size()}"))
    if out.shape != src.shape:
        bits.fill_(problem.pad >> 64 - 8 * out.element_size())
    if out.dtype != src.dtype and out.element_size() == 1:
        src = src.float().clamp(-torch.finfo(out.dtype).max, torch.finfo(out.dtype).max)
    bits[tuple(map(slice, src.shape))].copy_(src.to(out.dtype).view(bits.dtype))


def compute(op: str, problem: Any, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
    """Write the call's outputs. Its arguments have been checked, and `out` is among them."""
    with torch.autocast("cuda", enabled=False):
        if isinstance(problem, CopyProblem):
            return _copy(problem, *tensors)
        _gemm(op, problem, tensors, scalars)
