"""A packed weight in a compiled or exported graph, wherever the code finds it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.weights import sample

N, K = 70, 200


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Layer(torch.nn.Module):
    def __init__(self, kernels, weight):
        super().__init__()
        self.kernels, self.weight = kernels, weight

    def forward(self, x):
        return self.kernels.linear(x, self.weight)


HOLDERS = {
    "closure": lambda compiled, k, weight: compiled(lambda x: k.linear(x, weight)),
    "argument": lambda compiled, k, weight: lambda x: compiled(lambda x, weight: k.linear(x, weight))(x, weight),
    "attribute": lambda compiled, k, weight: compiled(Layer(k, weight)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_graph_serves_any_m_and_any_weight_of_its_form(k, whole, device, holder):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(backend=backend, fullgraph=True, dynamic=True)
    # The last has as many bytes as the others, so only its form tells it from them.
    for format, graphs in [("int8", 1), ("int8", 1), ("float8_e4m3fn", 2)]:
        given = sample(format, (N, K), device)
        function = HOLDERS[holder](compiled, k, given.pack())
        for x in (whole(5, K), whole(37, K)):
            assert torch.equal(function(x), (x.double() @ given.truth.T).bfloat16())
        assert backend.frame_count == graphs


def test_compiled_code_may_ask_a_weight_about_itself(device):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def described(weight):
        return weight.unpack(), weight.shape[-1], weight.format, weight.gated, weight.nbytes

    for format, shape, gated in [("int4", (N, K), True), ("float12", (N + 1, K + 1), False)]:
        given = sample(format, shape, device)
        values, *facts = described(weight := given.pack(gated=gated))
        assert torch.equal(values.double(), given.truth) and facts == [shape[1], format, gated, weight.nbytes]


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_that_holds_one_is_exported(k, whole, device, strict):
    given, x = sample("mxfp4", (N, K), device), whole(37, K)
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Layer(k, given.pack()), (whole(5, K),), dynamic_shapes=dynamic, strict=strict)
    assert torch.equal(program.module()(x), (x.double() @ given.truth.T).bfloat16())
