"""Checkpoints whose weights are packed, and `--weights`."""

import tomllib

import pytest

from tests.aot.models.configs import LLAMA, LLAVA
from tests.aot.models.test_quantized import DOWN, GATE_UP, LAYERS, OUT, QKV, compressed, group, tensors
from tests.support import command, synthetic_bundle

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = ("int4", 128)


def weight_only(*arguments, **others):
    return compressed(group(tensors(*arguments, **others), None))


@pytest.fixture
def packings(calls):
    """The format and group size of each layer that is packed."""

    def run(config, *options):
        found = calls(config, *options)
        pairs = ((name, each) for name in found for each in found[name] if each.weights != "plain")
        return {name: (each.weights, each.group_size) for name, each in pairs}

    return run


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ | {"desc_act": True, "sym": False}, INT4),
        (GPTQ | {"bits": 8, "group_size": -1}, ("int8", "row")),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "version": "GEMM"}, ("int4", 64)),
        (weight_only("int", "group", bits=4, group_size=32, symmetric=False), ("int4", 32)),
        (weight_only("int", "channel"), ("int8", "row")),
        (weight_only("float", "tensor"), ("float8_e4m3fn", "row")),
        (weight_only("float", "block", block_structure=[128, 128]), ("float8_e4m3fn", 128)),
        (weight_only("float", "group", bits=4, group_size=32), ("mxfp4", 32)),
    ],
)
def test_weight_only_methods(packings, settings, expected):
    assert packings(LLAMA | {"quantization_config": settings}) == dict.fromkeys(LAYERS, expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lm_head": True}, dict.fromkeys((*LAYERS, "lm_head"), INT4)),
        ({"modules_in_block_to_quantize": [["self_attn.o_proj"], ["mlp.down_proj"]]}, {OUT: INT4, DOWN: INT4}),
        ({"dynamic": {"+:.*down_proj": {"bits": 8}, "-:.*mlp": {}}}, {QKV: INT4, OUT: INT4, DOWN: ("int8", 128)}),
    ],
)
def test_gptq_chooses_its_modules(packings, settings, expected):
    assert packings(LLAMA | {"quantization_config": GPTQ | settings}) == expected


def test_gptq_spares_a_tower(packings):
    assert not [name for name in packings(LLAVA | {"quantization_config": GPTQ}) if name.startswith("vision_tower")]


def test_a_shard_of_one_group_has_row_scales(packings):
    narrow = LLAMA | {"quantization_config": GPTQ, "intermediate_size": 1024}
    assert packings(narrow, "--tp=8", "--layers=fused") == dict.fromkeys(LAYERS, INT4) | {DOWN: ("int4", "row")}


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_two_sets_of_artifacts_serve_every_call(calls, project, arch):
    found = calls(LLAMA | {"quantization_config": GPTQ}, "--layers=fused", f"--arch={arch}")
    assert {each.op for each in found[GATE_UP]} == {"linear", "gated_linear"}
    entries = tomllib.loads(project.manifest.read_text())["gemm"]
    assert sorted(each["epilogue"] for each in entries if "weights" in each) == ["gated", "linear"]
    result = command("check", synthetic_bundle(project.bundle, project.manifest), project.manifest, f"--arch={arch}")
    assert result.status == 0, result.out + result.err


def test_float12_is_served_beside_bfloat16(calls):
    plain, found = calls(LLAMA), calls(LLAMA, "--weights=float12")
    for name, workloads in plain.items():
        packed = [each._replace(weights="float12", group_size="row") for each in workloads]
        assert set(found[name]) == {*workloads, *packed}


def test_float12_needs_bfloat16(init):
    result = init(LLAMA | {"dtype": "float16"}, "--weights=float12")
    assert result.status == 2 and "add --dtype bfloat16" in result.err
