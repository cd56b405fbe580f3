"""Sends a model's linear layers through a bundle."""

from typing import Any, NamedTuple

import torch

from cubinet.errors import ArgumentError
from cubinet.format.view import View
from cubinet.kernels import Kernels
from cubinet.torch.tensors import gpu_refusal

_PROBES = (1, 3)  # rows: what an artifact accepts can differ for one row, and for an odd number


class Acceleration(NamedTuple):
    """By module name: the layers taken, and why each of the others was left."""

    taken: list[str]
    left: dict[str, str]

    def __str__(self) -> str:
        summary = f"took {len(self.taken)} linear layers and left {len(self.left)}"
        return "\n".join([summary, *(f"  {name}: {reason}" for name, reason in self.left.items())])


class _Forward:
    """Reads the layer's parameters at each call, so it follows `load_state_dict` and `to`."""

    def __init__(self, layer: Any, kernels: Kernels, is_transposed: bool) -> None:
        self.layer, self.kernels, self.is_transposed = layer, kernels, is_transposed

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        weight, bias = layer.weight, layer.bias
        # Training, autocast and the CPU keep the layer's own behaviour.
        if torch.is_grad_enabled() or torch.is_autocast_enabled() or not input.is_cuda:
            return type(layer).forward(layer, input)
        return self.kernels.linear(input, weight.T if self.is_transposed else weight, bias)


def _reason_to_leave(layer: Any, kernels: Kernels, is_transposed: bool) -> str | None:
    if not is_transposed and type(layer).forward is not torch.nn.Linear.forward:
        return "its class has a forward of its own"
    if "forward" in vars(layer) and not isinstance(layer.forward, _Forward):
        return "its forward was already replaced"
    if refusal := gpu_refusal("its weight", layer.weight):
        return refusal
    weight = layer.weight.T if is_transposed else layer.weight
    try:
        for rows in _PROBES:
            call = (
                "linear",
                View.dense((rows, weight.shape[1]), str(weight.dtype).removeprefix("torch.")),
                weight,
                layer.bias,
            )
            if not kernels.find(*call):
                return kernels.explain(*call)
    except ArgumentError as error:
        return str(error)
    return None


def accelerate(model: torch.nn.Module, kernels: Kernels) -> Acceleration:
    report = Acceleration([], {})
    for name, layer in model.named_modules():
        is_conv1d = type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")
        if is_conv1d or isinstance(layer, torch.nn.Linear):
            if reason := _reason_to_leave(layer, kernels, is_conv1d):
                report.left[name] = reason
            else:
                layer.forward = _Forward(layer, kernels, is_conv1d)
                report.taken.append(name)
    return report
