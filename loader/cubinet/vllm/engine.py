"""Joins Cubinet to an engine, between the making of its model and the loading of the weights.

vLLM's registries cannot do that. `register_linear_kernel` ranks a new kernel last, behind one that accepts every
layer, and a pluggable layer is replaced for all the engines in a process.
"""

from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import base_loader

from cubinet.errors import ArgumentError, NoKernelError
from cubinet.format.dtypes import dtype_name
from cubinet.format.schema import sha256
from cubinet.loading import load
from cubinet.runtime.kernels import Kernels
from cubinet.runtime.names import parsed
from cubinet.vllm import fusion, reloading
from cubinet.vllm.coverage import Coverage
from cubinet.vllm.model import take_layers
from cubinet.vllm.options import is_asked_for, options_of

_logger = init_logger("vllm.cubinet")  # vLLM shows only what is logged under its own name


def prepare(config: VllmConfig) -> None:
    """Refuse now what can be refused without a GPU."""
    _open(config)
    _check_load_format(config.load_config.load_format)
    _check_dtype(config)
    _watch_new_models()
    reloading.keep_layerwise()


def _open(config: VllmConfig) -> Kernels:
    return load(*options_of(config).folders(), batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


def _check_load_format(name: str) -> None:
    loader = model_loader._LOAD_FORMAT_TO_MODEL_LOADER.get(name, base_loader.BaseModelLoader)
    if loader.load_model is not base_loader.BaseModelLoader.load_model:
        raise ArgumentError(f"Cubinet cannot go with --load-format {name}, which builds the model in its own way")


def _check_dtype(config: VllmConfig) -> None:
    if options_of(config).weights and config.model_config and config.model_config.dtype != torch.bfloat16:
        raise ArgumentError(
            f'"weights": "float12" packs bfloat16, and this model runs in {dtype_name(config.model_config.dtype)}; '
            'take "weights" out, or pass --dtype bfloat16'
        )


@cache
def _watch_new_models() -> None:
    initialize = base_loader.initialize_model

    @wraps(initialize)
    def initialize_and_take(vllm_config: VllmConfig, **keywords: Any) -> Module:
        if not is_asked_for(vllm_config):
            return initialize(vllm_config, **keywords)
        kernels = _open(vllm_config)
        # A model copies the compiler's settings when it is made.
        fusion.install(vllm_config, _cache_key(vllm_config, kernels))
        model = initialize(vllm_config, **keywords)
        _take(model, vllm_config, kernels)
        return model

    base_loader.initialize_model = initialize_and_take


def _cache_key(config: VllmConfig, kernels: Kernels) -> str:
    """All that decides which layers are taken, and how. vLLM's own key has the options, but only a bundle's path."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    most_tokens = config.scheduler_config.max_num_batched_tokens
    return sha256(repr((parsed(kernels.name).settings, kernels.device(), most_tokens, sources)).encode())


def _take(model: Module, config: VllmConfig, kernels: Kernels) -> None:
    coverage = Coverage(kernels, config.scheduler_config.max_num_batched_tokens)
    with set_current_vllm_config(config):
        outcome = take_layers(model, config, coverage)
    if outcome.left and options_of(config).on_miss == "raise":
        raise NoKernelError(f'on_miss is "raise", and some layers would stay with vLLM. {outcome}')
    kernels.preload()
    _logger.info("%s", outcome)
