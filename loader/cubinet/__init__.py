"""Launch prebuilt GEMM and copy kernels, with no compiler. Start with `load`."""

from cubinet.errors import ArgumentError, BundleError, Error, NoKernelError
from cubinet.kernels import Kernels, Plan, accelerate, load
from cubinet.schema import Artifact

__all__ = [
    "ArgumentError",
    "Artifact",
    "BundleError",
    "Error",
    "Kernels",
    "NoKernelError",
    "Plan",
    "accelerate",
    "load",
]
