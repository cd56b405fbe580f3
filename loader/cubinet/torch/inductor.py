"""Inductor passes that put Cubinet's operators into a compiled graph. They leave alone whatever they cannot take."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOATS, dtype_name
from cubinet.format.schema import sha256
from cubinet.format.view import View
from cubinet.ops.methods import passed_by
from cubinet.runtime.kernels import Kernels, launcher_named
from cubinet.torch import gpu, operators, private
from cubinet.torch.precision import allows_tf32, keeps_up_with_tf32

_ACTIVATIONS = {
    functional.relu: "relu",
    torch.relu: "relu",
    "relu": "relu",
    functional.silu: "silu",
    functional.gelu: "gelu",
}
_ODD = 33  # the first of the values that symbols are also tried at
_GraphPass: Any = private.GRAPH_PASS()


def _value(node: object) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def _is_plain(value: object) -> bool:
    """Not a DTensor or a nested tensor, not sparse, and not wrapped by vmap, jvp or grad."""
    if type(value) is not private.FAKE_TENSOR() or private.IS_TRANSFORMED()(value):
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not value.is_nested and gpu.index_of(value) is not None


def _view(tensor: Tensor, evaluated: Callable[[Any], int]) -> View:
    def number(extent: int | torch.SymInt) -> int:
        return extent if isinstance(extent, int) else evaluated(extent.node)

    shape, strides = [*map(number, tensor.shape)], [*map(number, tensor.stride())]
    return View.of(shape, strides, dtype_name(tensor.dtype), number(tensor.storage_offset()) * tensor.element_size())


def _geometries(args: Sequence[object]) -> list[list[object]]:
    """The arguments at the sizes that were traced, and at odd ones, which the fewest artifacts serve.

    The graph will run at any size that its symbols can take. Reading a symbol in these ways adds no guard.
    """
    odd: dict[object, int] = {}

    def at_odd_sizes(symbolic: Any) -> int:
        for symbol in sorted(symbolic.expr.free_symbols, key=str):
            odd.setdefault(symbol, _ODD + 2 * len(odd))
        return int(symbolic.expr.subs(odd))

    def as_traced(symbolic: Any) -> int:
        return at_odd_sizes(symbolic) if symbolic.hint is None else symbolic.hint

    return [[_view(arg, how) if isinstance(arg, Tensor) else arg for arg in args] for how in (as_traced, at_odd_sizes)]


class _Pass(_GraphPass):
    def __init__(self, kernels: Kernels, stand_ins: Mapping[str, str]) -> None:
        """`stand_ins` go by the operators' names, such as "aten.add.Tensor"."""
        self.kernels, self.stand_ins = kernels, stand_ins

    def uuid(self) -> str:
        """Inductor's cache key. The loader's name covers its bundles."""
        settings = type(self).__name__, self.kernels.name, sorted(self.stand_ins.items())
        return sha256(repr(settings).encode() + Path(__file__).read_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles its settings to key its caches, and open kernels cannot be."""
        return _unpickled, (type(self), self.kernels.name, self.stand_ins)

    def __deepcopy__(self, _: object) -> "_Pass":
        return self

    def _serves(self, op: str, *args: object, **kwargs: Any) -> bool:
        if not all(_is_plain(arg) for arg in args if isinstance(arg, Tensor)):
            return False
        try:
            return all(self.kernels.find(op, *views, **kwargs) for views in _geometries(args))
        except ArgumentError:
            return False

    def _replace(self, at: Node, last: Node, op: str, options: tuple[Any, ...], tensors: Sequence[object]) -> None:
        """A call, made where `at` is, takes the place of `last`."""
        graph, name = at.graph, self.kernels.name
        with graph.inserting_before(at):
            args: Any = name, operators.spell(name, op, options).call, [*tensors], [], []
            new = graph.call_function(torch.ops.cubinet.call.default, args)
        new.meta.update(last.meta)
        last.replace_all_uses_with(new)
        for node in dict.fromkeys((last, at)):
            graph.erase_node(node)


def _unpickled(kind: type[_Pass], kernels: str, stand_ins: Mapping[str, str]) -> _Pass:
    loader = launcher_named(kernels)
    assert isinstance(loader, Kernels)
    return kind(loader, stand_ins)


class _Layer(NamedTuple):
    x: object
    weight: object
    bias: object
    is_transposed: bool  # the weight is (K, N)


def _layer(node: Node) -> _Layer | None:
    if node.target is functional.linear and "out" not in node.kwargs:
        named = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | dict(node.kwargs)
        return _Layer(named["input"], named["weight"], named.get("bias"), is_transposed=False)
    if node.target is torch.addmm and len(node.args) == 3 and not node.kwargs:
        bias, x, weight = node.args
        return _Layer(x, weight, bias, is_transposed=True)
    return None


def _activation(node: Node) -> tuple[Node, str | None]:
    """The activation that alone uses the node, if there is one, and its name."""
    user = next(iter(node.users)) if len(node.users) == 1 else node
    name = _ACTIVATIONS.get(user.target) if user.op in ("call_function", "call_method") else None
    if name is None or user.args[:1] != (node,) or "out" in user.kwargs:
        return node, None
    return user, "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else name


class _Linear(_Pass):
    """Runs before autograd, while a layer and its activation are still single calls."""

    def __call__(self, graph: Graph) -> None:
        # A dual tensor looks like any other once its level has ended.
        if any("dual_level" in str(node.target) for node in graph.nodes):
            return
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            if layer := _layer(node):
                self._take(node, layer)

    def _take(self, node: Node, layer: _Layer) -> None:
        result, x, weight, bias = map(_value, (node, layer.x, layer.weight, layer.bias))
        tensors = [result, x, weight] if layer.bias is None else [result, x, weight, bias]
        if not all(map(_is_plain, tensors)) or result.requires_grad:
            return
        # Under autocast the result's dtype differs from the inputs'.
        if dtype_name(result.dtype) not in FLOATS or any(each.dtype != result.dtype for each in tensors):
            return
        last, activation = _activation(node)
        weight = weight.T if layer.is_transposed else weight
        tf32 = result.dtype == torch.float32 and allows_tf32()
        if not _value(last).is_contiguous() or not self._serves(
            "linear", x, weight, bias, activation=activation, tf32=tf32
        ):
            return
        if tf32 and not keeps_up_with_tf32(self.kernels, *_geometries([x, weight, bias])[0], activation=activation):
            return
        weight_node = layer.weight
        if layer.is_transposed:
            with node.graph.inserting_before(node):
                weight_node = node.graph.call_function(torch.t, (layer.weight,))  # type: ignore[arg-type]
            weight_node.meta["example_value"] = weight
        passed = passed_by("linear", (layer.x, weight_node, layer.bias), {"activation": activation, "tf32": tf32})
        self._replace(node, last, "linear", passed.options, passed.tensors)


class _StandIns(_Pass):
    """Runs after autograd, on ATen's operators."""

    def __call__(self, graph: Graph) -> None:
        names = self.stand_ins
        for node in [node for node in graph.nodes if node.op == "call_function" and str(node.target) in names]:
            name, result, values = names[str(node.target)], _value(node), [_value(arg) for arg in node.args]
            if node.kwargs or not all(map(_is_plain, [result, *values])) or not result.is_contiguous():
                continue
            is_elementwise = all(each.dtype == result.dtype and str(each.shape) == str(result.shape) for each in values)
            if is_elementwise and self._serves("run", name, *values, result):
                options = passed_by("run", (name, *node.args, None), {}).options
                self._replace(node, node, "run", options, [*node.args, None])


def options(kernels: Kernels, *, stand_ins: Mapping[Any, str] | None = None) -> dict[str, Any]:
    """Settings for `torch.compile` under which linear layers run in the bundle, with bias and activation fused.

    Args:
        kernels: from `cubinet.load`.
        stand_ins: maps an element-wise ATen operator to a user's kernel that takes its inputs, then its result.

    Returns:
        What to pass as `torch.compile(model, options=...)`.

    Raises:
        ArgumentError: a stand-in takes a number, or writes another tensor than its last.
        NoKernelError: no bundle has a stand-in.
    """
    names = {str(operator): name for operator, name in (stand_ins or {}).items()}
    for name in names.values():
        *inputs, last = kernels.catalog.signature(name).parameters
        if not last.written or any(each.written or not each.shape for each in inputs):
            raise ArgumentError(
                f"{name} cannot stand in for an operator: it must take tensors, and write only the last"
            )
    return {
        "pre_grad_custom_pass": _Linear(kernels, {}),
        "post_grad_custom_pre_pass": _StandIns(kernels, names),
    }
