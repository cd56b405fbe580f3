"""The kernel families, as planning sees them: which variants each can build."""

from cubinet_aot.families import hopper
from cubinet_aot.families.request import Family

FAMILIES = {
    "hopper": Family("gemm", "cubinet_aot.kernels.gemm.hopper:HopperGemm", hopper.variants),
}
