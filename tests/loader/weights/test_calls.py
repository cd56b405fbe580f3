"""`linear` and `gated_linear` on packed weights."""

import pytest
import torch
from torch.nn import functional

import cubinet
from tests.gpu.support import HALVES, assert_close
from tests.support import gemm_entry, meta, synthetic_bundle, write
from tests.weights import GROUP_SIZES, PACKINGS, sample

N, K = 202, 328  # neither is a multiple of a tile, nor is half of N a multiple of 8
ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def gate_of(product, activation="silu"):
    gate, up = product.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


@pytest.fixture
def bare(tmp_path):
    """A bundle that serves no packed weight."""
    return synthetic_bundle(tmp_path, write(tmp_path / "bare.toml", gemm_entry()))


@pytest.mark.parametrize(("format", "group_size"), PACKINGS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_packing_is_served_at_any_m(k, whole, device, format, group_size, dtype):
    given = sample(format, (N, K), device, group_size)
    plain, gated = given.pack(), given.pack(gated=True)
    for m in (1, 19, 300):
        x = whole(m, K, dtype=dtype)
        product = x.double() @ given.truth.T
        assert torch.equal(k.linear(x, plain), product.to(dtype))
        assert torch.equal(k.linear(x, gated), product.to(dtype))
        assert_close(k.gated_linear(x / 8, gated), gate_of(product / 8))


@pytest.mark.parametrize(
    ("format", "shape"), [("int4", (50257, 72)), ("mxfp4", (2880, 2880)), ("float12", (70, 2112)), ("int8", (3, 5))]
)
def test_real_extents(k, whole, device, format, shape):
    given, x = sample(format, shape, device), whole(3, shape[1])
    assert torch.equal(k.linear(x, given.pack()), (x.double() @ given.truth.T).bfloat16())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("m", [5, 150])
def test_bias_activation_and_residual_also_in_place(k, whole, device, activation, gated, m):
    given, x, bias, residual = sample("int4", (N, K), device), whole(m, K) / 8, whole(N), whole(m, N)
    weight = given.pack(gated=gated)
    expected = ACTIVATIONS[activation](x.double() @ given.truth.T + bias) + residual
    assert_close(found := k.linear(x, weight, bias, activation=activation, residual=residual), expected)
    assert k.linear(x, weight, bias, activation=activation, residual=residual, out=residual) is residual
    assert torch.equal(residual, found)


INPUTS = {
    "one axis": lambda whole: whole(K),
    "leading axes": lambda whole: whole(2, 3, 5, K),
    "batches apart": lambda whole: whole(3, 9, K)[:, :5],
    "permuted": lambda whole: whole(2, 3, 5, K).permute(2, 1, 0, 3),
    "odd address": lambda whole: whole(7 * K + 1)[1:].view(7, K),
    "odd pitch": lambda whole: whole(7, K + 1)[:, :K],
    "column-major": lambda whole: whole(K, 7).T,
    "broadcast": lambda whole: whole(K).expand(7, K),
    "no rows": lambda whole: whole(0, K),
    "no batches": lambda whole: whole(0, 4, K),
}


@pytest.mark.parametrize("name", INPUTS)
def test_x_may_be_laid_out_in_any_way(k, whole, device, name):
    given, x = sample("float12", (N, K), device), INPUTS[name](whole)
    weight, product = given.pack(gated=True), x.double() @ given.truth.T
    assert torch.equal(k.linear(x, weight), product.bfloat16())
    assert_close(k.gated_linear(x, weight, activation="gelu_tanh"), gate_of(product, "gelu_tanh"))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("view", [lambda room: room[1:8, 3 : N + 3], lambda room: room.T[2:9, 1 : N + 1]])
def test_only_out_is_written(k, whole, device, view, gated):
    given, x, room = sample("mxfp4", (N, K), device), whole(7, K), whole(N + 9, N + 9)
    expected = room.clone()
    view(expected).copy_(x.double() @ given.truth.T)
    k.linear(x, given.pack(gated=gated), out=view(room))
    assert torch.equal(room, expected)


def test_what_lies_past_a_row_of_x_is_not_read(k, whole, device):
    given, room = sample("int4", (N, K), device), whole(7, 512)
    room[:, K:] = torch.nan
    assert torch.equal(k.linear(room[:, :K], given.pack()), (room[:, :K].double() @ given.truth.T).bfloat16())


def test_weights_of_one_size_in_bytes_are_told_apart(k, whole, device):
    x = whole(4, K)
    for format, n, gated in [("int8", N, False), ("float8_e4m3fn", N, False), ("int8", N, True), ("int8", 200, True)]:
        given = sample(format, (n, K), device)
        assert torch.equal(k.linear(x, given.pack(gated=gated)), (x.double() @ given.truth.T).bfloat16())


WRONG = {
    r"x must be \(..., K\)": lambda k, x, weight: k.linear(x[:, :-8], weight),
    "x is float32": lambda k, x, weight: k.linear(x.float(), weight),
    "bias": lambda k, x, weight: k.linear(x, weight, x[0]),
    "gated=True": lambda k, x, weight: k.gated_linear(x, weight),
    "weight is on meta": lambda k, x, weight: k.linear(x, weight.to("meta")),
    "weight's data": lambda k, x, weight: k.linear(x, cubinet.PackedWeight(weight.data[1:], weight.form)),
    r"weight \(N, K\)": lambda k, x, weight: k.linear(x, sample("int4", (2, N, K), x.device).pack()),
    "out overlaps weight": lambda k, x, weight: k.linear(x, weight, out=weight.data.view(x.dtype)[:, :N]),
    "b must be a torch tensor, not PackedWeight": lambda k, x, weight: k.gemm(x, weight),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_call_is_refused(k, whole, device, message):
    with pytest.raises(cubinet.ArgumentError, match=message):
        WRONG[message](k, whole(4, K), sample("int4", (N, K), device).pack())


@needs_gpu
@pytest.mark.parametrize(("format", "group_size"), PACKINGS)
@pytest.mark.parametrize("op", ["linear", "gated_linear"])
def test_a_rows_bits_depend_neither_on_m_nor_on_its_place(bundles, device, format, group_size, op):
    call = getattr(cubinet.load(*bundles, batch_invariant=True), op)
    weight = sample(format, (1090, 2880), device, group_size).pack(gated=op == "gated_linear")
    x = (torch.randn(3000, 2880, device=device) / 32).bfloat16()
    whole_batch = call(x, weight)
    for m in (1, 2, 8, 9, 16, 17, 33, 64, 65, 129, 513, 2048):
        assert torch.equal(call(x[5 : 5 + m], weight), whole_batch[5 : 5 + m]), m


@pytest.mark.parametrize("format", GROUP_SIZES)
def test_batch_invariance_splits_k_alike_at_any_m(bundles, format):
    kernels, weight = cubinet.load(*bundles, batch_invariant=True), sample(format, (256, 16384), "meta").pack()
    plans = [kernels.plan("linear", meta(m, 16384), weight, arch="sm_90") for m in (1, 64, 4096)]
    assert len({plan.schedule.split for plan in plans}) == 1


@pytest.mark.parametrize("format", GROUP_SIZES)
def test_a_miss_runs_in_torch_if_asked(bare, whole, device, format):
    given, x, bias = sample(format, (N, K), device), whole(2, 3, K), whole(N)
    weight, product, fallback = given.pack(gated=True), x.double() @ given.truth.T, cubinet.load(bare, on_miss="torch")
    assert torch.equal(fallback.linear(x, weight, bias, activation="relu"), (product + bias).relu().bfloat16())
    assert_close(fallback.gated_linear(x, weight), gate_of(product))
    assert [f"with {format}" in problem for problem in fallback.stats().misses] == [True, True]
    with pytest.raises(cubinet.NoKernelError, match=f'weights = "{format}"'):
        cubinet.load(bare).linear(x, weight)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_86", "sm_100", "sm_120"])
@pytest.mark.parametrize(("format", "group_size"), PACKINGS)
def test_a_miss_gives_the_entry_that_serves_it(bare, tmp_path, arch, format, group_size):
    weight, useless = sample(format, (N, K), "meta", group_size).pack(gated=True), cubinet.load(bare)
    calls = [
        (("linear", meta(1, K), weight), {"out_dtype": "float32"}),
        (("linear", meta(K, 999).T, weight, meta(N)), {"activation": "gelu", "residual": meta(999, N)}),
        (("gated_linear", meta(40, K, dtype=torch.float16), weight), {}),
    ]
    for args, kwargs in calls:
        entry = useless.explain(*args, arch=arch, **kwargs).partition("would serve it:")[2]
        kernels = cubinet.load(synthetic_bundle(tmp_path / "built", write(tmp_path / "advice.toml", entry)))
        assert kernels.find(*args, arch=arch, **kwargs), entry


def test_find_explain_and_plans(k, whole, device):
    given, x = sample("int4", (N, K), device, 64), whole(9, K)
    weight = given.pack()
    found, plan = k.find("linear", x, weight), k.plan("linear", x, weight)
    assert {(each.weights.format, each.weights.group_size) for each in found} == {("int4", 64)}
    assert plan.artifact == found[0] and found[0].name in k.explain("linear", x, weight)
    assert not any(each.weights for each in k.find("linear", x, whole(N, K)))
    for each in k.plans("linear", x, weight):
        assert torch.equal(each(x, weight), (x.double() @ given.truth.T).bfloat16()), each.artifact.name
    with pytest.raises(cubinet.ArgumentError, match="the plan was made for"):
        plan(x, given.pack(gated=True))


@needs_gpu
@pytest.mark.parametrize("is_served", [True, False])
def test_a_first_call_is_captured_in_a_cuda_graph(k, bare, whole, device, is_served):
    kernels = k if is_served else cubinet.load(bare, on_miss="torch")
    given, x = sample("int4", (N, K), device), whole(9, K)
    weight = given.pack()
    x.float() @ x.float().T  # cuBLAS cannot start up during a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.linear(x, weight)
    x.copy_(whole(9, K))
    graph.replay()
    assert torch.equal(out, (x.double() @ given.truth.T).bfloat16())
