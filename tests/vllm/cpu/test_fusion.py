"""The compile pass, on the graphs that Inductor gives it."""

import ast
from functools import partial

import pytest
import torch
from torch._inductor import config as inductor_config
from torch.nn import functional
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.activation import MulAndSilu, SiluAndMul

import cubinet
from cubinet.vllm.fusion import FusionPass
from tests.support import synthetic_bundle, write

gelu_tanh = partial(functional.gelu, approximate="tanh")
WIDTH, HALF = 128, 64


class PassHasRun(Exception):
    """Stops Inductor, whose code for a CPU is slow to compile and is not what is tested."""


def halves(activation):
    return lambda y: activation(y[..., :HALF]) * y[..., HALF:]


def chunks(y):
    gate, up = y.chunk(2, -1)
    return functional.silu(gate) * up


def fused(kernels, after, *, has_bias=False, earlier=None, pack=None):
    """The calls of Cubinet in `after(linear(x))` once the pass has run. The graph must give what it gave before."""
    weight, bias = (0.1 * torch.randn(shape, dtype=torch.bfloat16) for shape in ((WIDTH, 256), (WIDTH,)))
    weight = pack(weight) if pack else weight
    graphs = []

    def run_pass(graph):
        FusionPass("", 64, earlier)(graph)
        graph.lint()
        graphs.append(torch.fx.GraphModule(graph.owning_module, graph))
        raise PassHasRun

    def function(x):
        return after(kernels.linear(x, weight, bias if has_bias else None))

    x = torch.randn(6, 256, dtype=torch.bfloat16)
    torch._dynamo.reset()
    torch._dynamo.mark_dynamic(x, 0)
    settings = inductor_config.patch(post_grad_custom_post_pass=run_pass, force_disable_caches=True)
    with settings, pass_context(Range(1, 64)), pytest.raises(Exception, match="PassHasRun"):
        torch.compile(function, fullgraph=True)(x)

    (graph,) = graphs
    x = torch.randn(10, 256, dtype=torch.bfloat16)
    stored = weight.data
    by_shape = {(2, "tokens"): x, (stored.dim(), len(stored)): stored, (1, WIDTH): bias}
    inputs = []
    for value in (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")):
        if isinstance(value, torch.Tensor):
            inputs.append(by_shape[value.dim(), value.shape[0] if isinstance(value.shape[0], int) else "tokens"])
        else:
            inputs.append(len(x))
    torch.testing.assert_close(graph(*inputs)[0], function(x), rtol=0.03, atol=0.03)
    (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.cubinet.call.default)
    op, options, *_ = ast.literal_eval(call.args[1])
    return op, options[0]


@pytest.fixture
def kernels(bundle):
    return cubinet.load(bundle)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        pytest.param(SiluAndMul.forward_native, ("gated_linear", "silu"), id="vllm's gate"),
        pytest.param(halves(gelu_tanh), ("gated_linear", "gelu_tanh"), id="gelu gate"),
        pytest.param(chunks, ("gated_linear", "silu"), id="chunks"),
        pytest.param(lambda y: chunks(y.view(1, len(y), -1)) + 1, ("gated_linear", "silu"), id="in a batch of one"),
        pytest.param(functional.gelu, ("linear", "gelu"), id="gelu"),
        pytest.param(gelu_tanh, ("linear", "gelu_tanh"), id="gelu_tanh"),
        pytest.param(functional.silu, ("linear", "silu"), id="silu"),
        pytest.param(lambda y: functional.relu(y).square(), ("linear", "relu"), id="squared relu"),
    ],
)
def test_what_an_epilogue_computes_is_fused(after, expected, kernels):
    assert fused(kernels, after) == expected


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda y: MulAndSilu.forward_native(None, y), id="up first"),
        pytest.param(halves(functional.gelu), id="exact gelu gate"),
        pytest.param(halves(lambda gate: functional.silu(gate.clamp(max=0.5))), id="clamped"),
        pytest.param(halves(lambda gate: (gate.float() / (2 + (-gate.float()).exp())).bfloat16()), id="a constant"),
        pytest.param(lambda y: functional.silu(y[..., ::2]) * y[..., 1::2], id="interleaved"),
        pytest.param(lambda y: functional.silu(y[..., :32]) * y[..., 96:], id="not halves"),
        pytest.param(lambda y: functional.silu(y[..., :HALF]) * y[..., :HALF], id="the gate twice"),
        pytest.param(lambda y: chunks(y.view(-1, HALF)), id="halves of each head"),
        pytest.param(lambda y: SiluAndMul.forward_native(y) + y.sum(), id="the result is used again"),
        pytest.param(lambda y: (gate := functional.silu(y[..., :HALF])) * y[..., HALF:] + gate, id="so is the gate"),
        pytest.param(lambda y: chunks(y + 1), id="an adapter adds to it"),
    ],
)
def test_anything_else_is_left_alone(after, kernels):
    assert fused(kernels, after) == ("linear", None)


def test_a_bias_goes_with_an_activation_but_not_with_a_gate(kernels):
    assert fused(kernels, functional.gelu, has_bias=True) == ("linear", "gelu")
    assert fused(kernels, chunks, has_bias=True) == ("linear", None)


def test_a_packed_weight_takes_a_gate_only_if_it_was_packed_for_one(kernels):
    plain, gated = (partial(cubinet.pack_weight, format="float12", gated=each) for each in (False, True))
    assert fused(kernels, chunks, pack=gated) == ("gated_linear", "silu")
    assert fused(kernels, chunks, pack=plain) == ("linear", None)
    assert fused(kernels, functional.gelu, has_bias=True, pack=gated) == ("linear", "gelu")


def test_nothing_is_fused_that_the_bundle_lacks(tmp_path):
    manifest = write(tmp_path / "kernels.toml", '[[gemm]]\narch = "sm_90a"\ndtype = "bfloat16"')
    assert fused(cubinet.load(synthetic_bundle(tmp_path, manifest)), chunks) == ("linear", None)


def test_a_users_own_pass_still_runs_and_is_in_the_key(kernels):
    seen = []
    own = CallableInductorPass(seen.append, uuid="own")
    assert fused(kernels, chunks, earlier=own) == ("gated_linear", "silu")
    assert len(seen) == 1
    assert FusionPass("", 64, own).uuid() != FusionPass("", 64, None).uuid()
