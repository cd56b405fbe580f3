"""What each operation should give, computed by torch in float64, and how close a result must come."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubinet.dtypes import FLOAT8
from cubinet.epilogue.operations import OPERATIONS
from cubinet.schema import SCALE_BLOCK, Artifact, Graph

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    **{name: partial(OPERATIONS[name].reference, torch) for name in ("relu", "gelu", "gelu_tanh", "silu")},
}


def scaled(matrix: Tensor, scale: Tensor | None) -> Tensor:
    """`matrix` in float64, times a scale that has one value, one for each line, or one for each block."""
    if scale is None:
        return matrix.double()
    scale = scale.double().reshape(1, 1) if scale.dim() < 2 else scale.double()
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, matrix.shape[axis]):
            scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, matrix.shape[axis])
    return matrix.double() * scale


def evaluate(graph: Graph, product: Tensor, operands: Mapping[str, Any]) -> dict[str, Tensor]:
    """An epilogue's outputs by name, `out` among them. Reductions keep their batch axis."""
    values: list[Any] = []
    ports = {port.name: port for port in graph.ports}
    leaves = {"accum": product}
    if graph.gated:
        leaves = dict(zip(("gate", "up"), product.chunk(2, -1), strict=True))
    shape = next(iter(leaves.values())).shape
    for node in graph.nodes:
        if node.op in ("input", "literal"):
            given = operands.get(node.text, 0.0) if node.op == "input" else float(node.text)
            values.append(torch.as_tensor(given, dtype=torch.float64, device=product.device))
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
                axes = {"row": (-2,), "column": (-1,)}.get(port.kind, (-2, -1))
                value = {"sum": value.sum, "max": value.amax, "min": value.amin}[port.reduce](axes, keepdim=True)
            outputs[port.name] = value
    return outputs


def reference(op: str, a: Tensor, b: Tensor, *others: Any, activation: str | None = None, **_: Any) -> Tensor:
    """For the operations that a workload can name, with their methods' arguments."""
    if op == "scaled_gemm":
        product, bias = scaled(a, others[0]) @ scaled(b, others[1]), others[2]
    else:
        product, bias = a.double() @ b.double().T, others[0] if others else None
    if op == "gated_linear":
        gate, up = product.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up
    return ACTIVATIONS[activation](product if bias is None else product + bias)


def mismatch(found: Tensor, expected: Tensor, artifact: Artifact) -> str | None:
    """Allows the result's own rounding, and an accumulation error in proportion to a typical value."""
    if not found.is_floating_point():
        wrong = found.view(torch.int32) != expected.long().int()
    else:
        error = 2e-5
        if artifact.accumulator == "float16" or artifact.precision == "fast":
            error = 3e-2
        elif artifact.operands["a"].dtype in FLOAT8 or artifact.precision == "tf32":
            error = 5e-3
        rounded, typical = expected.to(found.dtype), expected.nan_to_num(0, 0, 0).square().mean().sqrt()
        allowed = torch.finfo(found.dtype).eps * expected.abs() + error * (typical + expected.abs())
        is_same = (found == rounded) | (found.isnan() & rounded.isnan())
        wrong = ~(is_same | ((found.double() - expected).abs() <= allowed))
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    example = f"at {first} it is {found[first].item()}, not {expected[first].item()}"
    return f"{int(wrong.sum())} of {wrong.numel()} values differ; {example}"
