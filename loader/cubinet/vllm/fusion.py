"""The compile pass that moves a gate, or an activation, into the GEMM before it.

It goes by what the graph computes, so it needs to know no model, and leaves alone any that does something else.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from cubinet.format.dtypes import dtype_name
from cubinet.ops.linear.spec import LinearOptions
from cubinet.ops.methods import passed_by
from cubinet.ops.packed import Form, Packed
from cubinet.ops.workload import Activation, Workload
from cubinet.runtime.kernels import Kernels, launcher_named
from cubinet.torch import operators, private
from cubinet.vllm.coverage import Coverage, manifest, packed_workload

_logger = init_logger("vllm.cubinet")
_gelu_tanh = partial(functional.gelu, approximate="tanh")
Function = Callable[[Tensor], Tensor]


class _Fusion(NamedTuple):
    """`op` with this activation gives `function` of a plain layer's result."""

    op: str
    activation: Activation
    function: Function


def _sliced(activation: Function, y: Tensor) -> Tensor:
    half = y.shape[-1] // 2
    return activation(y[..., :half]) * y[..., half:]


def _chunked(activation: Function, y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return activation(gate) * up


_GATES = [
    _Fusion("gated_linear", "silu", partial(_sliced, functional.silu)),
    _Fusion("gated_linear", "silu", partial(_chunked, functional.silu)),
    _Fusion("gated_linear", "gelu_tanh", partial(_sliced, _gelu_tanh)),
    _Fusion("gated_linear", "gelu_tanh", partial(_chunked, _gelu_tanh)),
]
_ACTIVATIONS = [
    _Fusion("linear", "gelu", functional.gelu),
    _Fusion("linear", "gelu_tanh", _gelu_tanh),
    _Fusion("linear", "relu", functional.relu),
    _Fusion("linear", "silu", functional.silu),
]


class _Linear(NamedTuple):
    """A call of `linear` with no more than a bias."""

    node: Node
    result: Node  # the same, or its only user if that just regroups the tokens
    kernels: Kernels
    operands: list[Node]  # x, the weight, and the bias if there is one
    form: Form | None  # of a packed weight

    def workload(self) -> Workload:
        x, weight, *bias = (operand.meta["val"] for operand in self.operands)
        dtype = dtype_name(x.dtype)
        workload = packed_workload(self.form, dtype) if self.form else Workload("linear", dtype, tuple(weight.shape))
        return workload._replace(bias=bool(bias))

    def arguments(self, op: str, **options: object) -> tuple[Any, ...]:
        """Of the graph operator, for this call on the same operands."""
        x, weight, *bias = self.operands
        passed = passed_by(op, (x, Packed(weight, str(self.form)) if self.form else weight, *bias), options)
        name = self.kernels.name
        return name, operators.spell(name, op, passed.options).call, [*passed.tensors], [], []


class FusionPass(InductorPass):
    """`key` becomes a part of vLLM's compile cache key. vLLM has room for one pass, so a user's own is `earlier`."""

    def __init__(self, key: str, most_tokens: int, earlier: InductorPass | None) -> None:
        self.key, self.most_tokens, self.earlier = key, most_tokens, earlier

    def uuid(self) -> str:
        return self.hash_dict({"cubinet": self.key, "earlier": self.earlier and self.earlier.uuid()})

    def __call__(self, graph: Graph) -> None:
        if self.earlier and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        for node in graph.find_nodes(op="call_function", target=torch.ops.cubinet.call.default):
            if layer := _plain_linear(node):
                self._fuse(layer)

    def _fuse(self, layer: _Linear) -> None:
        plain = layer.workload()
        may_be_gated = not plain.bias and (layer.form.gated if layer.form else plain.shape[0] % 2 == 0)
        for fusion in [*_GATES, *_ACTIVATIONS] if may_be_gated else _ACTIVATIONS:
            if match := _match(layer.result, fusion.function):
                workload = plain._replace(op=fusion.op, activation=fusion.activation)
                if miss := Coverage(layer.kernels, self.most_tokens).miss(workload):
                    _logger.info_once(
                        "Cubinet would fuse %s with this manifest: %s", fusion.activation, manifest([miss])
                    )
                else:
                    _replace(layer, match, fusion)
                return


def install(config: VllmConfig, key: str) -> None:
    settings = config.compilation_config.inductor_compile_config
    earlier = settings.get(current_platform.pass_key)
    if isinstance(earlier, FusionPass):  # a draft model shares its target's settings
        earlier = earlier.earlier
    settings[current_platform.pass_key] = FusionPass(key, config.scheduler_config.max_num_batched_tokens, earlier)


def _plain_linear(node: Node) -> _Linear | None:
    args: Any = node.args
    name, call, tensors, *_ = args
    operands = [each for each in tensors if each is not None]
    kernels = launcher_named(name)
    if not isinstance(kernels, Kernels) or len(operands) not in (2, 3):
        return None
    if not isinstance(options := operators.options_of(name, call), LinearOptions):
        return None
    layer = _Linear(node, _regrouped(node), kernels, operands, options.form)
    _, plain_call, plain_tensors, *_ = layer.arguments("linear")
    return layer if call == plain_call and [*tensors] == plain_tensors else None


def _regrouped(node: Node) -> Node:
    user = next(iter(node.users)) if len(node.users) == 1 else node
    if user.target is not torch.ops.aten.reshape.default:
        return node
    width = user.meta["val"].shape[-1]
    keeps_rows = isinstance(width, int) and width == node.meta["val"].shape[-1]
    return user if keeps_rows else node


@cache
def _pattern(function: Function, axes: int, width: int, dtype: torch.dtype) -> Any:
    """The function as this torch decomposes it. Its constants must match too, and none depends on the tokens."""
    y = torch.empty((2,) * (axes - 1) + (width,), dtype=dtype, device="meta")
    traced = private.TRACE_DECOMPOSED()(lambda y: function(y), [y])
    return private.PATTERN_OF()(traced, argnames=["y"])


def _match(node: Node, function: Function) -> Any:
    """Where the graph applies the function to the node, if it does nothing else with it."""
    y = node.meta["val"]
    pattern = _pattern(function, y.dim(), y.shape[-1], y.dtype)
    for last in node.graph.find_nodes(op="call_function", target=pattern.fns[0]):
        match = pattern.match(last)
        if match and match.kwargs["y"] is node and set(node.users) <= set(match.nodes):
            return match
    return None


def _replace(layer: _Linear, match: Any, fusion: _Fusion) -> None:
    """The layer's nodes stay where they are, and now give what the match did."""
    last = match.output_node()
    width = last.meta["val"].shape[-1]
    layer.node.args = layer.arguments(fusion.op, activation=fusion.activation)
    if layer.result is not layer.node:
        shape: Any = layer.result.args[1]
        layer.result.update_arg(1, [*shape[:-1], width])
    for node in dict.fromkeys((layer.node, layer.result)):
        before = node.meta["val"]
        # Inductor gives an operator its inputs with the strides that they have here.
        inputs = map_arg(node.args, lambda each: each.meta["val"])
        node.meta = {"val": before.new_empty((*before.shape[:-1], width)), "eager_input_vals": (inputs, {})}
    last.replace_all_uses_with(layer.result)
    match.erase_nodes()
