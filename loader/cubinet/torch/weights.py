"""Counts a model's weights in bytes, by the kind of layer that holds them."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cubinet.torch import private
from cubinet.torch.packed_layer import PackedLayer

LINEAR = "linear layers"
EXPERTS = "experts"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Weight(NamedTuple):
    module: str
    kind: str
    tensor: Tensor


def is_conv1d(kind: type) -> bool:
    """Transformers' linear layer whose weight is stored (K, N)."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_linear(kind: type) -> bool:
    return is_conv1d(kind) or issubclass(kind, nn.Linear)


def _kind(name: str, module: nn.Module) -> str:
    if is_linear(type(module)):
        return LINEAR
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embeddings"
    if isinstance(module, _CONVOLUTIONS):
        return "convolutions"
    if "experts" in name.split(".") or type(module).__name__.endswith("Experts"):
        return EXPERTS
    return "norms and other weights"


def _tensors(module: nn.Module) -> list[Tensor]:
    """Its own that a checkpoint holds. Quantized layers often keep their weights in buffers."""
    state: dict[str, object] = {"weight": module.weight} if isinstance(module, PackedLayer) else {}
    private.SAVE_OWN_STATE()(module, state, prefix="", keep_vars=True)
    return [each for each in state.values() if isinstance(each, Tensor)]


def has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _identity(tensor: Tensor) -> Hashable:
    """Weights may be tied as one parameter, or as two over the same memory."""
    return (tensor.device, tensor.data_ptr(), tensor.numel()) if has_memory(tensor) else id(tensor)


def weights(model: nn.Module, first: Container[str]) -> Iterator[Weight]:
    """Each once. Of the modules that share one, it goes to one that is named in `first`, or else to a linear layer."""
    modules = dict(model.named_modules())
    seen: dict[Hashable, Tensor] = {}  # holds them, so that no `id` is used again
    for name in sorted(modules, key=lambda name: (name not in first, not is_linear(type(modules[name])))):
        owner = name.partition(".parametrizations.")[0]  # as of a convolution with a normalized weight
        for tensor in _tensors(modules[name]):
            if not nn.parameter.is_lazy(tensor) and _identity(tensor) not in seen:
                seen[_identity(tensor)] = tensor
                yield Weight(name, _kind(owner, modules[owner]), tensor)


class Split(NamedTuple):
    taken: int
    left: dict[str, int]  # by kind, the largest first


def split(model: nn.Module, taken: Container[str]) -> Split:
    """The bytes in the modules that are named, and in all others."""
    taken_bytes = 0
    left: Counter[str] = Counter()
    for weight in weights(model, taken):
        nbytes = weight.tensor.numel() * weight.tensor.element_size()
        if weight.module in taken:
            taken_bytes += nbytes
        else:
            left[weight.kind] += nbytes
    return Split(taken_bytes, dict(left.most_common()))
