"""Under any tracer a call is recorded or refused, and a saved graph finds its loader again by content."""

import gc
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import cubinet
from tests.calls import CALLS
from tests.support import PYTHONPATH, ROOT, run_python


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize(
    "options",
    [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}],
    ids=["real", "pre-dispatch", "fake", "symbolic"],
)
def test_make_fx_records_a_call_that_was_cached(k, whole, options):
    x, other, w = whole(4, 16), whole(4, 16), whole(8, 16)
    for _ in range(2):  # the second trace meets what the first one cached
        k.linear(x, w)
        graph = make_fx(lambda x, w: k.linear(x, w) + 1, **options)(x, w)
        assert torch.equal(graph(other, w), other @ w.T + 1)


def test_a_users_dispatch_mode_sees_the_call(k, whole):
    x, seen = whole(4, 16), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    expected = k.linear(x, x)
    with Spy():
        found = [k.linear(x, x) for _ in range(2)]
    assert seen == ["cubinet.call.default"] * 2 and all(torch.equal(each, expected) for each in found)


def test_fake_tensors_give_a_fake_result(k, whole):
    x = whole(4, 16)
    with FakeTensorMode() as mode:
        result = k.gated_linear(mode.from_tensor(x), mode.from_tensor(x))
    assert (result.shape, result.dtype, result.device) == ((4, 2), x.dtype, x.device) and not k.stats().hits


@pytest.mark.filterwarnings("ignore")
def test_the_old_tracers_are_refused(k, whole):
    x = whole(4, 16)
    k.linear(x, x)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        with pytest.raises(cubinet.ArgumentError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(lambda y: k.linear(y, x), x)
    with pytest.raises(cubinet.ArgumentError, match="x must be a torch tensor, not Proxy"):
        torch.fx.symbolic_trace(lambda y: k.linear(y, x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_program_is_saved_loaded_and_lowered(k, device, tmp_path, name, strict):
    make, call = CALLS[name]
    example, args = make(5, device), make(37, device)
    dynamic = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(one.dim()) if one.shape[axis] != other.shape[axis]}
        for one, other in zip(example, args, strict=True)
    ]
    module = Module(lambda *args: call(k, *args))
    program = torch.export.export(module, tuple(example), dynamic_shapes=(tuple(dynamic),), strict=strict)
    torch.export.save(program, tmp_path / "saved.pt2")
    loaded = torch.export.load(tmp_path / "saved.pt2")
    for each in (loaded, loaded.run_decompositions()):
        torch.testing.assert_close(each.module()(*args), call(k, *args), rtol=0, atol=0)


def test_a_graph_runs_only_on_a_loader_with_its_settings(bundles, whole):
    x = whole(4, 16)
    invariant = cubinet.load(bundles[0], batch_invariant=True)
    graph, digest = make_fx(lambda x: invariant.linear(x, x))(x), invariant.catalog.bundles[0].digest
    others = cubinet.load(bundles[0]), cubinet.load(*bundles, batch_invariant=True)
    invariant = None
    gc.collect()
    with pytest.raises(cubinet.BundleError, match=f"batch_invariant=True.*{digest}"):
        graph(x)
    again = cubinet.load(bundles[0], batch_invariant=True)
    assert torch.equal(graph(x), x @ x.T)
    assert [len(each.stats().hits) for each in (again, *others)] == [1, 0, 0]


NEW_PROCESS = """
import sys, torch
import cubinet
folder, *bundles = sys.argv[1:]
x, w = torch.load(folder + "/inputs.pt")
program = torch.export.load(folder + "/saved.pt2").module()
artifact = torch._inductor.CompiledArtifact.load(path=folder + "/artifact", format="binary")
if not x.is_cuda:
    from tests.emulator import Emulator
    Emulator(setattr)
try:
    program(x, w)
except cubinet.BundleError as error:
    print("cubinet.load(" in str(error))
k = cubinet.load(*bundles, batch_invariant=True)
print(torch.equal(program(x, w), x @ w.T @ w), torch.equal(artifact(x, w)[0], x @ w.T @ w))
print(*(plan.artifact.id for plan in k._graph_plans.values()))
"""


def test_a_new_process_needs_only_the_same_load(bundles, whole, tmp_path):
    x, w, k = whole(4, 16), whole(8, 16), cubinet.load(*bundles, batch_invariant=True)
    plan = k.plans("linear", x, w)[-1]

    def function(x, w):
        return k.gemm(plan(x, w), w)

    torch.save((x, w), tmp_path / "inputs.pt")
    torch.export.save(torch.export.export(Module(function), (x, w)), tmp_path / "saved.pt2")
    graph = make_fx(lambda x, w: (function(x, w),))(x, w)
    artifact = torch._inductor.standalone_compile(graph, [x, w], dynamic_shapes="from_example_inputs")
    artifact.save(path=str(tmp_path / "artifact"), format="binary")
    path = ":".join([PYTHONPATH, str(ROOT), *sys.path])
    assert run_python(NEW_PROCESS, tmp_path, *bundles, path=path).split() == ["True"] * 3 + [plan.artifact.id]


def test_aot_inductor_calls_back_into_the_loader(k, whole, tmp_path):
    x, w, cache = whole(4, 16), whole(8, 16), whole(3, 4, 8)

    def function(x, w, cache):
        operands = {"alpha": 2.0, "beta": 0.0}
        k.gemm(x, w.T, out=cache[1], epilogue="alpha_beta", operands=operands)
        return k.copy(k.linear(x, w), out=x.new_empty(5, 8), pad=3)

    program = torch.export.export(Module(function), (x, w, cache))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    x, expected_cache = whole(4, 16), cache.clone()
    expected = function(x, w, expected_cache)
    assert torch.equal(torch._inductor.aoti_load_package(package)(x, w, cache), expected)
    assert torch.equal(cache, expected_cache)
