"""The releases of vLLM that the plugin supports, and all that differs between them."""

from typing import NamedTuple

import vllm

from cubinet.errors import Error

_KERNELS = "vllm.model_executor.kernels.linear"


class Release(NamedTuple):
    """Where it keeps the classes of its 8-bit kernels, and its way of reloading weights in place."""

    fp8: str
    int8: str
    block_fp8: str
    any_block_fp8: str
    direct_reload: str | None = None


_RELEASES = {
    "0.26": Release(
        fp8=f"{_KERNELS}.scaled_mm.cutlass.CutlassFP8ScaledMMLinearKernel",
        int8=f"{_KERNELS}.scaled_mm.cutlass.CutlassInt8ScaledMMLinearKernel",
        block_fp8=f"{_KERNELS}.scaled_mm.cutlass.CutlassFp8BlockScaledMMKernel",
        any_block_fp8=f"{_KERNELS}.scaled_mm.BlockScaledMMLinearKernel.Fp8BlockScaledMMLinearKernel",
    ),
    "0.36": Release(
        fp8=f"{_KERNELS}.fp8.cutlass.CutlassFp8LinearKernel",
        int8=f"{_KERNELS}.int8.cutlass.CutlassInt8LinearKernel",
        block_fp8=f"{_KERNELS}.fp8.cutlass.CutlassFp8BlockLinearKernel",
        any_block_fp8=f"{_KERNELS}.fp8.block_base.Fp8BlockLinearKernel",
        direct_reload="vllm.model_executor.model_loader.reload.direct",
    ),
}


def _series() -> str:
    return ".".join(vllm.__version__.split(".")[:2])


def is_supported() -> bool:
    return _series() in _RELEASES


def installed() -> Release:
    """An untested release is refused: one that laid a weight out differently would give wrong results."""
    if not is_supported():
        raise Error(
            f"Cubinet supports vLLM {' and '.join(_RELEASES)}, and this is {vllm.__version__}; "
            'install one of those, or take "cubinet" out of --additional-config'
        )
    return _RELEASES[_series()]
