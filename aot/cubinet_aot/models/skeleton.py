"""Builds a model with no weights, from transformers' own classes alone."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from cubinet_aot.errors import ManifestError
from cubinet_aot.models.checkpoint import Checkpoint

# For a config that names no class that transformers has. The first has the most layers.
_TASKS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_MAPPING,
)
# The first three can name code to download and run. The rest do not change a layer's shape, and are read elsewhere.
_DROPPED_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "dtype",
    "torch_dtype",
    "quantization_config",
)
_MAX_DEPTH = 4096  # each block takes time and memory to build
_RECORD = "kernels.record() writes a manifest from a model that is running"


def _inert(value: Any, where: str) -> Any:
    """A config's values, at any depth, without those that transformers would act on."""
    if isinstance(value, list):
        return [_inert(each, where) for each in value]
    if not isinstance(value, dict):
        return value
    for key, each in value.items():
        if key.endswith(("_layers", "n_layer")) and isinstance(each, int) and each > _MAX_DEPTH:
            raise ManifestError(f"{where}: {key} is {each}, past the limit of {_MAX_DEPTH}")
    kept = (key for key in value if key.lstrip("_").removesuffix("_internal") not in _DROPPED_KEYS)
    return {key: _inert(value[key], where) for key in kept}


def _config_class(checkpoint: Checkpoint) -> type[PreTrainedConfig]:
    where, kind = checkpoint.where, checkpoint.config.get("model_type")
    if not isinstance(kind, str):
        raise ManifestError(f"{where}: has no model_type, so it is not the config of a transformers model")
    if kind in CONFIG_MAPPING:
        return CONFIG_MAPPING[kind]
    unknown = f"{where}: transformers {transformers.__version__} has no model_type {kind!r:.80}"
    if "auto_map" in checkpoint.config:
        raise ManifestError(f"{unknown}, and init never runs a checkpoint's own code; {_RECORD}")
    raise ManifestError(f"{unknown}; a newer one may, and {_RECORD}")


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    for task in _TASKS:
        if type(config) in task:
            found: Any = task[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise LookupError("its key architectures must name the model's class")


@contextmanager
def _quietly() -> Iterator[None]:
    """Transformers warns of tokens and of kernels, neither of which bears on shapes."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def build(checkpoint: Checkpoint) -> PreTrainedModel:
    """On the meta device."""
    config_class = _config_class(checkpoint)
    values = _inert(checkpoint.config, checkpoint.where)
    try:
        with _quietly():
            config = config_class.from_dict(values)
            model_class = _model_class(config)
            with torch.device("meta"):
                return model_class(config)
    except Exception as error:  # a wrong value can make a model's constructor raise anything
        cause = " ".join(str(error).split())
        raise ManifestError(
            f"{checkpoint.where}: transformers cannot build this {config_class.model_type} model: "
            f"{type(error).__name__}: {cause:.400}"
        ) from error
