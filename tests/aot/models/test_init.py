"""`cubinet init`: from a model's config.json to a manifest."""

import json

import pytest

from cubinet_aot.manifest import workload
from tests.support import ROOT, command, synthetic_bundle, variants_of


def decoder(kind, hidden, inner, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | others


LLAMA = decoder("llama", 4096, 14336, 32, 8, 128256, torch_dtype="bfloat16")
QWEN2 = decoder("qwen2", 3584, 18944, 28, 4, 152064)
QWEN3 = decoder("qwen3", 1024, 3072, 16, 8, 151936, head_dim=128)
GEMMA = decoder("gemma", 2048, 16384, 8, 1, 256000, hidden_act="gelu", hidden_activation=None)
GEMMA3 = {
    "model_type": "gemma3",
    "torch_dtype": "float16",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240},
}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_inner": None, "vocab_size": 50257}


@pytest.fixture
def init(project):
    def run(config, *options):
        (path := project.folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return command("init", path, "-o", project.manifest, *options)

    return run


@pytest.fixture
def layers(init, project):
    def run(config, *options):
        result = init(config, *options)
        assert result.status == 0, result.err
        return {
            name: case.workload for case, *_ in workload.layers([project.manifest]) for name in case.name.split(", ")
        }

    return run


@pytest.mark.parametrize(
    ("name", "config", "tp"),
    [
        ("llama3-8b", LLAMA, 1),
        ("llama3-70b-tp8", decoder("llama", 8192, 28672, 64, 8, 128256), 8),
        ("qwen2.5-7b", QWEN2, 1),
        ("qwen3-0.6b", QWEN3, 1),
        ("gpt2", GPT2, 1),
    ],
)
def test_fused_shapes_are_the_benchmarks(layers, name, config, tp):
    expected = json.loads((ROOT / "benchmarks/shapes.json").read_text())["linear"][name]
    found = [list(case.shape) for case in layers(config, "--tp", tp, "--layers", "fused").values()]
    assert len(found) == 5 and found[: len(expected)] == expected


def test_kv_heads_are_replicated(layers):
    found = layers(LLAMA, "--tp", 16)
    assert (found["qkv_proj"].shape, found["k_proj"].shape) == ((256 + 2 * 128, 4096), (128, 4096))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, ""),
        (QWEN2, "qkv q k v"),
        (QWEN3 | {"attention_bias": True}, "qkv q k v o"),
        (LLAMA | {"mlp_bias": True}, "gate_up gate up down"),
    ],
)
def test_biases(layers, config, expected):
    assert {name for name, case in layers(config).items() if case.bias} == {f"{x}_proj" for x in expected.split()}


@pytest.mark.parametrize(
    ("config", "op", "activation"),
    [
        (LLAMA, "gated_linear", "silu"),
        (GEMMA, "gated_linear", "gelu_tanh"),
        (LLAMA | {"hidden_act": "relu"}, "linear", "none"),
        (LLAMA | {"mlp_bias": True}, "linear", "none"),
    ],
)
def test_the_gate_is_fused_where_gated_linear_can(layers, config, op, activation):
    case = layers(config)["gate_up_proj"]
    assert (case.op, case.activation) == (op, activation)


def test_a_nested_config_takes_the_defaults_of_transformers(layers):
    found = layers(GEMMA3)
    shapes = [found[name].shape for name in ("q_proj", "v_proj", "o_proj", "lm_head")]
    assert shapes == [(2048, 2560), (1024, 2560), (2560, 2048), (262208, 2560)]
    assert {case.dtype for case in found.values()} == {"float16"}


def test_gpt2_has_conv1d_layers_and_an_unaligned_head(layers, project):
    found = layers(GPT2)
    conv, fused = found["mlp.c_fc (Conv1D)"], found["mlp.c_fc"]
    assert (conv.shape, conv.b_layout, conv.bias) == ((3072, 768), "row", True)
    assert (fused.b_layout, fused.activation) == ("column", "gelu_tanh")
    assert (found["lm_head"].shape, found["lm_head (padded)"].shape) == ((50257, 768), (50304, 768))
    assert any(each.design.store == "staged" for each in variants_of(project.manifest))


@pytest.mark.parametrize(
    ("keys", "options", "dtype"),
    [({"dtype": "float16"}, [], "float16"), ({"torch_dtype": None}, [], "bfloat16"), ({}, ["--dtype=fp32"], "float32")],
)
def test_dtype(layers, keys, options, dtype):
    assert {case.dtype for case in layers(LLAMA | keys, *options).values()} == {dtype}


@pytest.mark.parametrize("archs", [["--arch=sm_90"], ["--arch=sm_86", "--arch=sm_100", "--arch=sm_120"]])
@pytest.mark.parametrize(
    ("config", "tp"),
    [
        (QWEN2, 4),
        (GEMMA3, 8),
        (GPT2, 1),
        (GPT2 | {"dtype": "float32"}, 3),
        (decoder("mistral", 256, 1002, 8, 2, 32001), 2),
        (decoder("llama", 256, 1004, 8, 2, 32004), 1),
    ],
)
def test_the_manifest_serves_its_own_workloads(init, project, config, tp, archs):
    assert init(config, "--tp", tp, *archs).status == 0
    result = command("check", synthetic_bundle(project.bundle, project.manifest), project.manifest, *archs)
    assert result.status == 0, result.out


def test_the_manifest_builds_as_it_is(init, project):
    assert init(GPT2, "--max-m", 100, "--json").json["layers"] == 10
    assert {tuple(layer.spans) for layer in workload.layers([project.manifest])} == {(range(1, 101),)}
    assert project.build()["dropped"] == 0


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, ["--tp=3"], "num_attention_heads is 32, which --tp 3 does not divide"),
        (LLAMA | {"intermediate_size": 1001}, ["--tp=2"], "intermediate_size is 1001"),
        (QWEN2, ["--tp=7"], "intermediate_size is 18944"),
        (decoder("llama", 768, 3072, 12, 4, 100), ["--tp=6"], "neither split nor replicated"),
        (GPT2, ["--tp=8"], "n_head is 12"),
        (LLAMA | {"model_type": "mixtral", "num_local_experts": 8}, [], "mixture of experts"),
        ({"model_type": "bert"}, [], "'bert' is not one of llama"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, [], "give --dtype"),
        (LLAMA | {"hidden_size": "big"}, [], "hidden_size: 'big' is not a whole number"),
        (LLAMA | {"torch_dtype": "int4"}, [], "dtype: 'int4' is not one of"),
        ({"model_type": "llama"}, [], "hidden_size is missing"),
        ("[]", [], "has no model_type"),
        ("{", [], "not valid JSON"),
        (LLAMA, ["--arch=sm_75"], "no kernels for sm_75"),
        (LLAMA, ["--max-m=1000000000"], "too large"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(init, project, config, options, cause):
    result = init(config, *options)
    assert result.status == 2 and cause in result.err and not project.manifest.exists()


def test_a_file_is_replaced_only_by_force(init, project):
    project.write("# mine")
    result = init(LLAMA)
    assert result.status == 2 and "--force" in result.err and project.manifest.read_text() == "# mine"
    assert init(LLAMA, "--force").status == 0 and "[[gemm]]" in project.manifest.read_text()


def test_the_config_is_never_replaced(init, project):
    result = init(LLAMA, "-o", project.folder / "config.json", "--force")
    assert result.status == 2 and json.loads((project.folder / "config.json").read_text()) == LLAMA


@pytest.mark.parametrize("key", ["quantization_config", "compression_config", "quantization"])
@pytest.mark.parametrize("place", ["plain", "outer", "inner"])
def test_a_key_marks_a_quantized_checkpoint(init, project, key, place):
    mark = {key: {"bits": 4}}
    inner = GEMMA3 | {"text_config": GEMMA3["text_config"] | mark}
    config = {"plain": LLAMA | mark, "outer": GEMMA3 | mark, "inner": inner}[place]
    result = init(config)
    assert result.status == 2 and f"has a {key}" in result.err and not project.manifest.exists()
    assert init(config, "--dtype", "bfloat16").status == 0


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"])
def test_a_file_marks_a_quantized_checkpoint(init, project, name):
    (project.folder / name).write_text("{}")
    for result in (init(LLAMA), command("init", project.folder, "-o", project.manifest)):
        assert result.status == 2 and f"has {name} beside it" in result.err and not project.manifest.exists()
    assert init(LLAMA, "--dtype", "bfloat16").status == 0


def test_a_tower_that_is_left_out_is_named(init, project):
    config = GEMMA3 | {"vision_config": {"hidden_size": 1152}, "audio_config": None}
    assert "left out: the vision tower" in init(config).out
    assert "\n# left out: the vision tower" in project.manifest.read_text()
    assert len(init(config, "--force", "--json").json["left_out"]) == 1
    assert init(LLAMA, "--force", "--json").json["left_out"] == []
