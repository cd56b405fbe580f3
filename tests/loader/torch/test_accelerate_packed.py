"""A model that `accelerate` packed behaves as its unpacked twin does."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import Linear, Parameter

import cubinet
from cubinet.torch import packed_tensor
from tests.loader.torch.test_accelerate import Doubling, counts
from tests.support import gemm_entry, synthetic_bundle, write

N, K = 192, 128


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def packed(model, kernels):
    return cubinet.accelerate(model, kernels, weights="float12")


@pytest.fixture(params=["Linear", "Conv1D"])
def twin(request, whole):
    is_plain = request.param == "Linear"
    twin = Linear(K, N) if is_plain else pytest.importorskip("transformers.pytorch_utils").Conv1D(N, K)
    twin.weight, twin.bias = Parameter(whole(*twin.weight.shape)), Parameter(whole(N))
    return twin


@pytest.fixture
def layer(k, twin):
    layer = copy.deepcopy(twin)
    assert packed(layer, k).packed == [""]
    return layer


@pytest.fixture
def x(whole):
    return whole(2, 3, K)


@pytest.fixture
def never_unpacked(monkeypatch):
    monkeypatch.setattr(packed_tensor, "unpacked", None)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def is_packed(layer):
    return "weight" not in dict(layer.named_parameters())


def test_calls_are_served_with_no_unpacking(k, layer, twin, x, device, never_unpacked):
    assert_same(layer(x), twin(x))
    with torch.autocast(device, torch.bfloat16):
        assert_same(layer(x.float()), twin(x))
    assert [*k.stats().hits.values()] == [2] and "float12" in str(k.stats().hits) and not k.stats().misses
    assert repr(layer) == repr(twin) and isinstance(layer, type(twin))


def test_nothing_is_packed_unasked_or_in_another_format(k, twin):
    weight = twin.weight
    assert not cubinet.accelerate(twin, k).packed and twin.weight is weight
    with pytest.raises(cubinet.ArgumentError, match='weights must be None or "float12"'):
        cubinet.accelerate(twin, k, weights="int4")


def test_each_original_is_freed_before_the_next_is_packed(k, device, monkeypatch):
    model = nn.Sequential(*(Linear(K, N) for _ in range(3))).to(device, torch.bfloat16)
    originals, alive, pack = [weakref.ref(each.weight) for each in model], [], packed_tensor.pack
    monkeypatch.setattr(packed_tensor, "pack", lambda *args: alive.append(count_alive()) or pack(*args))

    def count_alive():
        return sum(each() is not None for each in originals)

    gc.disable()
    try:
        packed(model, k)
        assert [*alive, count_alive()] == [3, 2, 1, 0]
        originals = [weakref.ref(each) for each in model.buffers()]
        del model
        assert len(originals) == 3 and count_alive() == 0
    finally:
        gc.enable()


def test_a_weight_is_described_with_no_unpacking(layer, twin, never_unpacked):
    def described(weight):
        return weight.dtype, weight.device, weight.shape, weight.stride(), weight.T.shape, weight.data.nbytes

    assert isinstance(layer.weight, torch.Tensor) and described(layer.weight) == described(twin.weight)


def _saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "product": lambda weight: weight @ weight.T,
    "cast": lambda weight: weight.to(torch.float32),
    "host": lambda weight: weight.cpu(),
    "views": lambda weight: weight.T[3:, ::2].reshape(-1),
    "chunks": lambda weight: torch.cat(weight.chunk(2)[::-1]),
    "bits": lambda weight: weight[1:].view(torch.int16),
    "list": lambda weight: torch.tensor(weight[1].tolist()),
    "number": lambda weight: torch.tensor(weight[5, 7].item()),
    "another's view": lambda weight: weight.new_ones(1).expand_as(weight),
    "copy": lambda weight: copy.deepcopy(weight),
    "saved": _saved,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weights_values_can_be_read(layer, twin, mode):
    outside = layer.weight
    with mode():
        for name, read in READS.items():
            assert all(torch.equal(read(each), read(twin.weight)) for each in (layer.weight, outside)), name


def _doubled(layer, other):
    layer.weight *= 2


def _merged(layer, other):
    layer.weight.data += other


def _replaced(layer, other):
    layer.weight.data = other.clone()


WRITES = [
    _doubled,
    _merged,
    _replaced,
    lambda layer, other: layer.weight.copy_(other),
    lambda layer, other: layer.weight.T[3:9].zero_(),
    lambda layer, other: layer.weight[:2].copy_(layer.weight[2:4]),
    lambda layer, other: layer.weight.__setitem__(other > 0, 1),
    lambda layer, other: torch.neg(other, out=layer.weight),
    lambda layer, other: nn.init.eye_(layer.weight),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_weight_is_packed(layer, twin, x, whole, mode):
    for number, change in enumerate(WRITES):
        other = whole(*twin.weight.shape)
        with mode():
            change(layer, other), change(twin, other)
        assert is_packed(layer) and torch.equal(layer(x), twin(x)), number


def test_a_change_that_could_not_be_kept_is_refused(layer):
    with pytest.raises(RuntimeError, match="assign a new Parameter"):
        layer.weight.t_()
    with pytest.raises(RuntimeError, match="assign a new Parameter"):
        layer.weight.data = layer.weight.float()
    with pytest.raises(TypeError, match="only be replaced by a Parameter"):
        layer.weight = layer.weight.clone()


def test_a_new_parameter_is_kept_as_it_is(k, layer, twin, x):
    layer.weight = twin.weight = Parameter(-twin.weight)
    assert_same(layer(x), twin(x))
    assert layer.weight is twin.weight and not [*layer.buffers()] and counts(k) == [1, 0]


def test_the_state_dict_has_ordinary_tensors_under_the_old_keys(layer, twin):
    found, expected = nn.Sequential(layer).state_dict(), nn.Sequential(twin).state_dict()
    assert [*found] == [*expected] and all(
        type(each) is torch.Tensor and each.is_contiguous() for each in found.values()
    )
    assert_same(found, expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loading_a_state_dict_packs_it(k, twin, x, assign, mode):
    with mode():
        model = nn.Sequential(copy.deepcopy(twin))
        model[0].bias = None
        packed(model, k)
    model[0].bias = Parameter(twin.bias.clone())
    twin.weight.neg_(), twin.bias.neg_()
    model.load_state_dict(nn.Sequential(twin).state_dict(), assign=assign)
    assert is_packed(model[0]) and torch.equal(model(x), twin(x))


def test_a_wrong_state_dict_is_reported_as_ever_and_changes_nothing(layer, twin, x):
    assert layer.load_state_dict({"other": x}, strict=False) == (["bias", "weight"], ["other"])
    for weight, message in [(twin.weight[1:], "size mismatch for weight"), (twin.weight / 0, "must be finite")]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({"weight": weight, "bias": twin.bias})
    assert is_packed(layer) and torch.equal(layer(x), twin(x))


def test_a_state_dict_of_another_dtype_is_cast_unless_it_is_assigned(layer, twin, x):
    state = {name: -each.float() for name, each in twin.state_dict().items()}
    layer.load_state_dict(state)
    assert is_packed(layer) and torch.equal(layer(x), -twin(x))
    layer.load_state_dict(state, assign=True)
    assert_same(dict(layer.named_parameters()), state)


def test_gradients_reach_the_input_and_the_bias(k, layer, twin, x):
    with torch.enable_grad():
        x.requires_grad_()
        found, expected = (torch.autograd.grad(each(x).sum(), [x, each.bias]) for each in (layer, twin))
    assert_same(found, expected)
    assert counts(k) == [0, 1] and not layer.weight.requires_grad


def test_other_calls_are_passed_back_to_torch(k, layer, twin, x, device):
    with torch.autocast(device, torch.float16):
        assert_same(layer(x), twin(x))
    assert_same(layer(x.as_subclass(Doubling)), twin(x.as_subclass(Doubling)))
    assert_same(torch.vmap(layer)(x), twin(x))
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.half())
    assert counts(k) == [0, 4]


@pytest.mark.parametrize(
    ("convert", "stays_packed"),
    [
        (lambda layer, device: layer.to(device, torch.bfloat16), True),
        (lambda layer, device: layer.cpu().to(device), True),
        (lambda layer, device: copy.deepcopy(layer), True),
        (lambda layer, device: layer.half(), False),
        (lambda layer, device: layer.to(torch.float32), False),
        (lambda layer, device: layer.type(torch.bfloat16), False),
    ],
)
def test_a_move_keeps_it_packed_and_a_cast_unpacks_it(k, layer, twin, x, device, convert, stays_packed):
    layer, twin = convert(layer, device), convert(twin, device)
    x = x.to(twin.weight.dtype)
    assert_same(layer(x), twin(x))
    assert is_packed(layer) == stays_packed and counts(k) == [1, 0]


def test_it_runs_on_the_host_and_can_be_emptied_and_loaded(layer, twin, x, device):
    assert_same(layer.cpu()(x.cpu()), twin(x).cpu())
    assert layer.to("meta").weight.is_meta
    layer.to_empty(device=device).load_state_dict(twin.state_dict())
    assert is_packed(layer) and torch.equal(layer(x), twin(x))


def test_a_deep_copy_has_its_own_bytes(layer, twin, x):
    other = copy.deepcopy(layer)
    layer.weight.zero_()
    assert torch.equal(other(x), twin(x)) and not torch.equal(layer(x), twin(x))


class Peeking(nn.Module):
    """Looks at its layer's weight, as T5 and Mamba do."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype)) + self.layer.weight[3, 5]


@pytest.mark.parametrize("form", ["compiled", "exported", "exported strictly"])
def test_it_is_compiled_and_exported(k, layer, twin, x, form):
    if form == "compiled":
        model = torch.compile(Peeking(layer), backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        model = torch.export.export(Peeking(layer), (x,), strict=form != "exported").module()
    assert torch.equal(model(x), Peeking(twin)(x)) and counts(k) == [1, 0]


def test_a_compiled_model_is_passed_back_under_autograd(layer, twin, x):
    with torch.enable_grad():
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, twin)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_cuda_graph_sees_weights_that_are_loaded_later(layer, twin, x):
    model = Peeking(layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x)
    twin.weight.neg_()
    layer.load_state_dict(twin.state_dict())
    graph.replay()
    assert_same(out, Peeking(twin)(x))


def test_the_report_says_what_was_packed_and_why_not(k, device):
    model = nn.ModuleDict({name: Linear(K, N, bias=False) for name in ("good", "tied", "part", "half_", "infinite")})
    model.update({"embedding": nn.Embedding(N, K), "small": Linear(K, 2), "attention": nn.MultiheadAttention(K, 2)})
    model.update({"again": model.good})
    model.to(device, torch.bfloat16)
    model.tied.weight, model.part.weight = model.embedding.weight, Parameter(model.embedding.weight[64:])
    model.half_.half(), model.infinite.weight[0].fill_(torch.inf)
    report = packed(model, k)
    reasons = {
        "tied": "is tied to",
        "part": "is tied to",
        "half_": "torch.float16",
        "infinite": "must be finite",
        "small": "so small",
        "attention.out_proj": "MultiheadAttention reads",
    }
    assert report.taken == ["good", *reasons] and report.packed == ["good"]
    assert all(reasons[name] in reason for name, reason in report.not_packed.items()) and len(report.not_packed) == 6
    assert model.tied.weight is model.embedding.weight and report.saved_bytes == N * (K // 2 - 4)
    assert str(report).splitlines()[1:3] == [
        "packed 1 of them as float12, which saves 11.5 kB",
        f"  not tied: {report.not_packed['tied']}",
    ]
    assert packed(model, k) == report and cubinet.accelerate(model, k) == report._replace(not_packed={})


def test_a_bundle_without_float12_leaves_the_weights_and_says_what_to_build(emulator, tmp_path):
    plain = cubinet.load(synthetic_bundle(tmp_path, write(tmp_path / "m.toml", gemm_entry())))
    report = packed(layer := Linear(K, N, bias=False, dtype=torch.bfloat16), plain)
    assert report.taken == [""] and 'weights = "float12"' in report.not_packed[""] and not is_packed(layer)


def test_a_bundle_with_only_float12_will_do(emulator, shipped):
    assert packed(Linear(K, N, dtype=torch.bfloat16), shipped("packed")).packed == [""]


def test_attention_that_was_packed_by_its_parts_stays_right(k, device):
    twin = nn.MultiheadAttention(K, 2, batch_first=True).to(device, torch.bfloat16).eval()
    attention, x = copy.deepcopy(twin), torch.randn(2, 5, K, device=device).bfloat16()
    assert packed(attention.out_proj, k).packed
    twin.load_state_dict(attention.state_dict())
    assert_same(attention(x, x, x), twin(x, x, x))


MODELS = {
    "llama": {"hidden_size": K, "intermediate_size": 2 * K, "num_hidden_layers": 1, "num_attention_heads": 2},
    "gpt2": {"n_embd": K, "n_layer": 1, "n_head": 2},
    "t5": {"d_model": K, "d_ff": 2 * K, "num_layers": 1, "num_heads": 2},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_model_runs_and_is_saved(k, device, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(name, vocab_size=N, tie_word_embeddings=True, **MODELS[name])
    model = kind.from_config(config).to(device, torch.bfloat16).eval()
    tokens = torch.randint(N, (2, 5), device=device)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if name == "t5" else {})
    expected = model(**inputs).logits

    report = packed(model, k)
    assert [*report.not_packed] == ["lm_head"] and not report.left and model.dtype == torch.bfloat16
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_tensor, "unpacked", None)
        found = model(**inputs).logits
    assert counts(k) == [len(report.taken), 0] and (found - expected).norm() < 0.02 * expected.norm()

    model.save_pretrained(tmp_path)
    assert_same(kind.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device).state_dict(), model.state_dict())
