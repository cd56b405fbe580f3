"""The layers as vLLM fuses and splits them. The shapes are worked out from its models' definitions."""

import json

import pytest

from tests.aot.models.configs import DEEPSEEK, GEMMA, GEMMA3, GPT2, LLAMA, QWEN2, QWEN3, SIGLIP, decoder, default
from tests.support import ROOT

PHI3 = decoder("phi3", 5120, 17920, 40, 10, 100352)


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
def test_the_shapes_are_the_benchmarks(shapes, name, config, tp):
    expected = json.loads((ROOT / "benchmarks/shapes.json").read_text())["linear"][name]
    found = [list(shape) for shape in shapes(config, "--tp", tp).values()]
    assert len(found) == 5 and found[: len(expected)] == expected


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        pytest.param(LLAMA, 16, {"self_attn.qkv_proj": (256 + 2 * 128, 4096)}, id="replicated KV heads"),
        pytest.param(
            PHI3,
            20,
            {"self_attn.qkv_proj": (256 + 2 * 128, 5120), "mlp.gate_up_proj": (1792, 5120)},
            id="fused in the checkpoint",
        ),
        pytest.param(
            default("phi", num_hidden_layers=1),
            2,
            {"self_attn.qkv_proj": (3072, 2048), "self_attn.dense": (2048, 1024), "mlp.fc2": (2048, 4096)},
            id="phi",
        ),
        pytest.param(
            GPT2,
            2,
            {"attn.c_attn": (1152, 768), "attn.c_proj": (768, 384), "mlp.c_fc": (1536, 768), "lm_head": (25152, 768)},
            id="no plan, and a padded vocabulary",
        ),
        pytest.param(
            default("falcon", num_hidden_layers=1, hidden_size=4096, num_attention_heads=64),
            4,
            {"self_attention.query_key_value": (1024 + 2 * 64, 4096)},
            id="one KV head",
        ),
        pytest.param(
            default("whisper"),
            2,
            {"self_attn.qkv_proj": (576, 384), "encoder_attn.q_proj": (192, 384), "encoder_attn.kv_proj": (384, 384)},
            id="cross attention",
        ),
        pytest.param(
            DEEPSEEK,
            8,
            {
                "self_attn.fused_qkv_a_proj": (2112, 7168),
                "self_attn.q_b_proj": (3072, 1536),
                "self_attn.kv_b_proj": (4096, 512),
                "self_attn.o_proj": (7168, 2048),
                "shared_experts.gate_up_proj": (512, 7168),
                "mlp.gate": (256, 7168),
            },
            id="latent attention",
        ),
        pytest.param(
            default("youtu", num_hidden_layers=1),
            2,
            {"self_attn.kv_b_proj": (2048, 512), "self_attn.o_proj": (2048, 1024)},
            id="latent attention in no plan",
        ),
        pytest.param(
            default("gpt_oss"),
            2,
            {"self_attn.qkv_proj": (2560, 2880), "self_attn.o_proj": (2880, 2048), "mlp.router": (128, 2880)},
            id="a plan that leaves out attention",
        ),
        pytest.param(
            default("qwen3_moe", head_dim=128),
            2,
            {"self_attn.qkv_proj": (2560, 2048), "mlp.gate": (128, 2048)},
            id="qwen3-moe",
        ),
        pytest.param(
            default("qwen3_5_text", num_hidden_layers=4),
            2,
            {"linear_attn.in_proj_qkvz": (6144, 4096), "linear_attn.out_proj": (4096, 2048)},
            id="gated delta network",
        ),
        pytest.param(
            GEMMA3,
            2,
            {
                "self_attn.qkv_proj": (2048, 2560),
                "lm_head": (131104, 2560),
                "vision_tower.self_attn.qkv_proj": (1728, 1152),
                "vision_tower.mlp.fc2": (1152, 2152),
            },
            id="nested configs",
        ),
        pytest.param(
            GEMMA3 | {"vision_config": SIGLIP | {"num_attention_heads": 9}},
            2,
            {"self_attn.qkv_proj": (2048, 2560), "vision_tower.mlp.fc2": (1152, 4304)},
            id="a tower that cannot be split",
        ),
    ],
)
def test_shapes_on_one_gpu(shapes, config, tp, expected):
    found = shapes(config, "--tp", tp)
    assert {name: found.get(name) for name in expected} == expected


def test_transformers_splits_only_what_its_plan_names(calls):
    found = calls(GEMMA3, "--tp=2", "--layers=separate")
    assert found["mlp.down_proj"][0].shape == (2560, 5120)
    assert found["vision_tower.mlp.fc2"][0].shape == (1152, 4304)


def test_a_split_that_no_plan_gives_is_noted(report):
    assert report(LLAMA, "--tp=2")["notes"] == report(GEMMA3)["notes"] == []
    assumed, whole = report(default("llava", text_config=LLAMA), "--tp=2")["notes"]
    assert assumed.startswith("in no tensor-parallel plan") and "vision_tower.mlp.fc1" in assumed
    assert whole == "taken to be whole on each GPU: multi_modal_projector.linear_1, multi_modal_projector.linear_2"


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        (LLAMA, 3, "qkv_proj has 32 attention heads, which --tp 3 does not divide"),
        (LLAMA | {"intermediate_size": 1001}, 2, "gate_up_proj has 1001 outputs"),
        (decoder("llama", 768, 3072, 12, 4, 100), 6, "4 KV heads, which --tp 6 can neither split nor replicate"),
        (GPT2, 8, "c_attn has 12 attention heads"),
        (default("mamba2", num_hidden_layers=2), 2, "no tensor-parallel plan for the layers of Mamba2ForCausalLM"),
    ],
)
def test_a_split_that_cannot_be_is_refused(init, project, config, tp, cause):
    result = init(config, "--tp", tp)
    assert result.status == 2 and cause in result.err and not project.manifest.exists()


@pytest.mark.parametrize(
    ("config", "gate"),
    [
        (LLAMA, "silu"),
        (PHI3, "silu"),
        (GEMMA, "gelu_tanh"),
        (LLAMA | {"hidden_act": "relu"}, None),
        (LLAMA | {"mlp_bias": True}, None),
    ],
)
def test_the_gate_is_fused_where_gated_linear_can(calls, config, gate):
    found = [(each.op, each.activation) for each in calls(config, "--layers=fused")["mlp.gate_up_proj"]]
    assert found == [("linear", "none"), *([("gated_linear", gate)] if gate else [])]


def test_epilogues(calls):
    found = calls(GPT2, "--layers=fused")
    parts = {name: [(each.bias, each.activation, each.residual) for each in found[name]] for name in found}
    assert parts == {
        "attn.c_attn": [(True, "none", False)],
        "attn.c_proj": [(True, "none", False), (True, "none", True)],
        "mlp.c_fc": [(True, "none", False), (True, "gelu_tanh", False)],
        "mlp.c_proj": [(True, "none", False), (True, "none", True)],
        "lm_head": [(False, "none", False)],
    }


def test_a_fused_layer_has_a_bias_if_any_part_has(calls):
    assert [name for name, each in calls(QWEN2, "--layers=fused").items() if each[0].bias] == ["self_attn.qkv_proj"]
    assert calls(default("whisper"), "--layers=fused")["encoder_attn.kv_proj"][0].bias  # its keys have none
