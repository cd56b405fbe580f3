"""Torch's setting for float32 products, which a layer follows when Cubinet runs it in torch's place."""

from typing import Any

import torch

from cubinet.runtime.kernels import Kernels
from cubinet.torch import private


@private.constant_under_dynamo  # it guards this setting itself
def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def keeps_up_with_tf32(kernels: Kernels, *args: object, **kwargs: Any) -> bool:
    """At full precision a float32 `linear` is many times slower than torch's in TF32. Only invariance is worth that."""
    found = kernels.find("linear", *args, tf32=True, **kwargs)
    return kernels.batch_invariant or any(artifact.precision == "tf32" for artifact in found)
