"""Launch prebuilt GEMM and copy kernels, with no compiler. Start with `load`."""

from cubinet.errors import ArgumentError, BundleError, Error, NoKernelError
from cubinet.format.schema import Artifact
from cubinet.kernels import Kernels, Plan, accelerate, load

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
