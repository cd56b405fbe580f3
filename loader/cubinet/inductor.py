"""Inductor passes that put Cubinet's operators into a compiled graph. They change only what the bundle serves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node
from torch.nn import functional

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import dtype_name
from cubinet.format.view import View
from cubinet.kernels import Kernels
from cubinet.torch import operators as torch_ops

_ACTIVATIONS = {
    functional.relu: "relu",
    torch.relu: "relu",
    "relu": "relu",
    functional.silu: "silu",
    functional.gelu: "gelu",
}


def _value(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def _view(tensor: torch.Tensor) -> View:
    """At the sizes that it was traced with. Reading a symbol's hint adds no guard."""
    shape, strides, (offset,) = (
        [each if isinstance(each, int) else each.node.hint or 2 for each in values]
        for values in (tensor.shape, tensor.stride(), [tensor.storage_offset()])
    )
    return View.of(shape, strides, dtype_name(tensor.dtype), offset * tensor.element_size())


class _Pass(CustomGraphPass):
    def __init__(self, kernels: Kernels, stand_ins: Mapping[Any, str]) -> None:
        self.kernels, self.stand_ins = kernels, stand_ins

    def uuid(self) -> Any:
        """Inductor's cache key: what the pass does depends on the bundles."""
        ids = [artifact.id for artifact in self.kernels.find()]
        return get_hash_for_files((str(Path(__file__)),), repr((type(self), self.kernels.handle, self.stand_ins, ids)))

    def _serves(self, op: str, *args: Any, **kwargs: Any) -> bool:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            return False
        views = [_view(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        try:
            return bool(self.kernels.find(op, *views, **kwargs))
        except ArgumentError:
            return False

    def _replace(self, graph: Graph, at: Node, last: Node, op: str, options: Any, tensors: Sequence[Any]) -> None:
        """A call, made where `at` is, takes the place of `last`."""
        call, _ = torch_ops.spell(self.kernels.handle, op, options)
        with graph.inserting_before(at):
            new = graph.call_function(torch.ops.cubinet.call.default, (self.kernels.handle, call, list(tensors), []))
        new.meta.update(last.meta)
        last.replace_all_uses_with(new)
        for node in dict.fromkeys((last, at)):
            graph.erase_node(node)


def _activation(node: Node) -> tuple[Node, str | None]:
    """The activation that alone uses the node, if there is one, and its name."""
    user = next(iter(node.users)) if len(node.users) == 1 else node
    name = _ACTIVATIONS.get(user.target) if user.op in ("call_function", "call_method") else None
    if name is None or user.args[:1] != (node,):
        return node, None
    return user, "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else name


class _Linear(_Pass):
    """Runs before autograd, while a layer and its activation are still single calls."""

    def __call__(self, graph: Graph) -> None:
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            if node.target is functional.linear:
                named = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | dict(node.kwargs)
                self._take(graph, node, named["input"], named["weight"], named.get("bias"), is_transposed=False)
            elif node.target is torch.addmm and len(node.args) == 3 and not node.kwargs:
                self._take(graph, node, node.args[1], node.args[2], node.args[0], is_transposed=True)

    def _take(self, graph: Graph, node: Node, x: Any, weight: Any, bias: Any, *, is_transposed: bool) -> None:
        result, values = _value(node), [_value(each) for each in (x, weight, bias) if each is not None]
        # Under autocast the result's dtype differs from the inputs'.
        if result is None or result.requires_grad or any(each is None or each.dtype != result.dtype for each in values):
            return
        last, activation = _activation(node)
        values[1] = values[1].T if is_transposed else values[1]
        if _value(last).is_contiguous() and self._serves("linear", *values, activation=activation):
            if is_transposed:
                with graph.inserting_before(node):
                    weight = graph.call_function(torch.t, (weight,))
                weight.meta["example_value"] = values[1]
            self._replace(graph, node, last, "linear", (activation, None), [None, x, weight, bias, None])


class _StandIns(_Pass):
    """Runs after autograd, on ATen's operators."""

    def __call__(self, graph: Graph) -> None:
        for node in [node for node in graph.nodes if node.op == "call_function" and node.target in self.stand_ins]:
            name, result, values = self.stand_ins[node.target], _value(node), [_value(arg) for arg in node.args]
            is_elementwise = all(
                isinstance(each, torch.Tensor) and each.dtype == result.dtype and str(each.shape) == str(result.shape)
                for each in values
            )
            if (
                is_elementwise
                and not node.kwargs
                and result.is_contiguous()
                and self._serves("run", name, *values, result)
            ):
                self._replace(graph, node, node, "run", (name, ("tensor",) * (len(values) + 1)), [*node.args, None])


def options(kernels: Kernels, *, stand_ins: Mapping[Any, str] | None = None) -> dict[str, Any]:
    """For `torch.compile(model, options=...)`: linear layers run in the bundle, with bias and activation fused.

    `stand_ins` maps an element-wise ATen operator to a user's kernel that takes its inputs, then its result.
    """
    for name in (stand_ins or {}).values():
        *inputs, last = kernels.catalog.signature(name).parameters
        if not last.written or any(each.written or not each.shape for each in inputs):
            raise ArgumentError(
                f"{name} cannot stand in for an operator: it must take tensors, and write only the last"
            )
    return {
        "pre_grad_custom_pass": _Linear(kernels, {}),
        "post_grad_custom_pre_pass": _StandIns(kernels, stand_ins or {}),
    }
