"""What each operation should give, computed by torch in float64, and how close a result must come."""

from typing import Any

import torch
from torch import Tensor

from cubinet.format.dtypes import FLOAT8
from cubinet.format.schema import Artifact
from cubinet.torch.reference import ACTIVATIONS, scaled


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


def mismatch(found: Tensor, expected: Tensor, artifact: Artifact, k: int = 0) -> str | None:
    """Allows the result's own rounding, and an accumulation error in proportion to a typical value."""
    if not found.is_floating_point():
        wrong = found.view(torch.int32) != expected.long().int()
    else:
        error = 2e-5
        if artifact.accumulator == "float16" or artifact.precision == "fast":
            error = 3e-2
        elif artifact.operands["a"].dtype in FLOAT8 or artifact.precision == "tf32":
            error = 5e-3
        error = max(error, k / 16 * 2**-23)  # tensor cores truncate the sum after each 16 of K
        rounded, typical = expected.to(found.dtype), expected.nan_to_num(0, 0, 0).square().mean().sqrt()
        allowed = torch.finfo(found.dtype).eps * expected.abs() + error * (typical + expected.abs())
        is_same = (found == rounded) | (found.isnan() & rounded.isnan())
        wrong = ~(is_same | ((found.double() - expected).abs() <= allowed))
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    example = f"at {first} it is {found[first].item()}, not {expected[first].item()}"
    return f"{int(wrong.sum())} of {wrong.numel()} values differ; {example}"
