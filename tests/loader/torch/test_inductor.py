"""The Inductor pass takes what the bundle serves, and leaves every other graph as plain compile runs it."""

import logging

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.autograd import forward_ad
from torch.nn import functional

import cubinet
import cubinet.inductor
from tests.support import gemm_entry, synthetic_bundle, write


def passed(kernels, function, *args, **options):
    """Runs the first pass alone on Dynamo's graph, so that no C++ is compiled."""

    def backend(module, _):
        cubinet.inductor.options(kernels)["pre_grad_custom_pass"](module.graph)
        module.recompile()
        return module

    with torch.no_grad():
        return torch.compile(function, backend=backend, fullgraph=True, **options)(*args)


def calls(kernels):
    return sum(kernels.stats().hits.values())


def test_both_compile_caches_stay_on(k, whole, caplog):
    x, w = whole(4, 16), whole(8, 16)
    counters.clear()
    with fresh_cache(), torch.no_grad(), caplog.at_level(logging.WARNING):
        for _ in range(2):
            torch.compiler.reset()
            layer = torch.compile(lambda x, w: functional.linear(x, w).relu(), options=cubinet.inductor.options(k))
            assert torch.equal(layer(x, w), (x @ w.T).relu())
    assert calls(k) == 2 and not caplog.records
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1 and not counters["inductor"]["fxgraph_cache_bypass"]


def _dual(x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(functional.linear(forward_ad.make_dual(x, x), w)).tangent


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.vmap(lambda row: functional.linear(row, w))(x),
        lambda x, w: torch.func.jvp(lambda x: functional.linear(x, w), (x,), (x,)),
        lambda x, w: torch.func.grad(lambda x: functional.linear(x, w).sum())(x),
        _dual,
        lambda x, w: functional.linear(x, w[0]),
        lambda x, w: functional.linear(x.double(), w.double()),
        lambda x, w: torch.addmm(x[:, :8], x, w.T),
    ],
    ids=["vmap", "jvp", "grad", "dual", "a vector", "float64", "a full bias"],
)
def test_what_it_cannot_take_is_left_alone(k, whole, function):
    x, w = whole(4, 16), whole(8, 16)
    torch.testing.assert_close(passed(k, function, x, w), function(x, w), rtol=0, atol=0)
    assert calls(k) == 0


def test_a_jagged_tensor_is_left_alone(k, whole):
    x, w = torch.nested.nested_tensor([whole(2, 16), whole(3, 16)], layout=torch.jagged), whole(8, 16)
    assert torch.equal(passed(k, lambda x, w: functional.linear(x, w), x, w).values(), x.values() @ w.T)
    assert calls(k) == 0


def test_a_distributed_tensor_is_left_alone(k, whole, device):
    from torch import distributed
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x, w, mesh = whole(4, 16), whole(8, 16), init_device_mesh(device, (1,))
        args = [DTensor.from_local(each, mesh, [Replicate()]) for each in (x, w)]
        assert torch.equal(passed(k, lambda x, w: functional.linear(x, w), *args).to_local(), x @ w.T)
        with pytest.raises(cubinet.ArgumentError, match="DTensor"):
            k.linear(*args)
    finally:
        distributed.destroy_process_group()
    assert calls(k) == 0


def test_a_size_that_may_change_is_taken_only_if_any_size_is_served(emulator, tmp_path):
    aligned = cubinet.load(synthetic_bundle(tmp_path, write(tmp_path / "m.toml", gemm_entry())))
    x, w = torch.ones(4, 16).bfloat16(), torch.ones(8, 16).bfloat16()
    passed(aligned, lambda x, w: functional.linear(x, w), x, w, dynamic=True)
    assert calls(aligned) == 0
    passed(aligned, lambda x, w: functional.linear(x, w), x, torch.nn.Parameter(w), dynamic=True)
    assert calls(aligned) == 1


def test_float32_follows_torchs_precision(emulator, bundles, tmp_path, tf32):
    x, w = torch.ones(2048, 1024), torch.ones(1024, 1024)
    exact = cubinet.load(synthetic_bundle(tmp_path, write(tmp_path / "m.toml", gemm_entry(dtype="float32"))))
    passed(exact, lambda x, w: functional.linear(x, w), x, w)
    assert not emulator.launched
    passed(cubinet.load(*bundles), lambda x, w: functional.linear(x, w), x, w)
    assert [artifact.precision for artifact in emulator.launched] == ["tf32"]


def test_a_users_kernel_stands_in_for_add(k, whole):
    x, y = whole(4, 16, dtype=torch.float32), whole(4, 16, dtype=torch.float32)
    options = cubinet.inductor.options(k, stand_ins={torch.ops.aten.add.Tensor: "add"})
    assert torch.equal(torch.compile(lambda x, y: x + y, options=options)(x, y), x + y) and calls(k) == 1
