"""A manifest serves all that `accelerate` calls when the model really runs, and lists those calls as its workloads."""

import pytest
import torch
import transformers
from transformers import AutoConfig
from transformers.initialization import no_init_weights

import cubinet
from cubinet_aot.manifest import workload
from tests.emulator import Emulator
from tests.support import synthetic_bundle

TOKENS = torch.tensor([[5, 6, 7]])
TEXT = {"input_ids": TOKENS}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
DECODER = SMALL | {"num_key_value_heads": 2, "vocab_size": 301, "pad_token_id": 0}
VISION = SMALL | {"hidden_size": 32, "image_size": 28, "patch_size": 14}
IMAGE = {"input_ids": torch.tensor([[9, 9, 9, 9, 5]]), "pixel_values": torch.zeros(1, 3, 28, 28)}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 24, "first_k_dense_replace": 1}


def keep_one_block(config):
    """The calls are the same, and the model is quicker to make."""
    for key in ("num_hidden_layers", "decoder_layers", "num_decoder_layers"):
        if hasattr(config, key):
            setattr(config, key, 1)
    return config


@pytest.fixture
def assert_serves(report, project, monkeypatch):
    def run(source, model, inputs):
        found = report(source, "--layers=separate")
        Emulator(monkeypatch.setattr)
        kernels = cubinet.load(synthetic_bundle(project.bundle, project.manifest))
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # aligned, as on a GPU; a file's tensors need not be
        taken = cubinet.accelerate(model.eval(), kernels)
        assert taken.left == {}

        with torch.no_grad(), kernels.record() as log:
            for precision in ("high", "highest"):
                torch.set_float32_matmul_precision(precision)
                model(**inputs)
        assert not kernels.stats().misses
        log.write(recorded := project.folder / "recorded.toml")
        seen, written = (
            {each.case.workload for each in workload.layers([path])} for path in (recorded, project.manifest)
        )
        assert written == seen
        return found, taken

    yield run
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("openai-community/gpt2", TEXT),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", TEXT),
        ("google-bert/bert-base-uncased", TEXT),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXT),
        ("google/flan-t5-small", TEXT | {"decoder_input_ids": TOKENS}),
        ("openai/whisper-tiny", {"input_features": torch.zeros(1, 80, 3000), "decoder_input_ids": TOKENS}),
        ("google/vit-base-patch16-224", {"pixel_values": torch.zeros(1, 3, 224, 224)}),
        ("facebook/wav2vec2-base-960h", {"input_values": torch.zeros(1, 2000)}),
    ],
)
def test_a_model_on_the_hub(assert_serves, name, inputs):
    config = keep_one_block(AutoConfig.from_pretrained(name))
    with no_init_weights():
        model = getattr(transformers, config.architectures[0])(config).to(config.dtype or torch.float32)
    assert_serves(name, model, inputs)


@pytest.mark.parametrize(
    ("name", "keys", "inputs"),
    [
        ("PhiForCausalLM", DECODER, TEXT),
        ("Phi3ForCausalLM", DECODER, TEXT),
        ("MixtralForCausalLM", DECODER, TEXT),
        ("Qwen3MoeForCausalLM", DECODER | {"moe_intermediate_size": 16}, TEXT),
        ("GptOssForCausalLM", DECODER | {"num_local_experts": 4}, TEXT),
        ("DeepseekV3ForCausalLM", DECODER | LATENT | {"num_hidden_layers": 2, "moe_intermediate_size": 16}, TEXT),
        (
            "LlavaForConditionalGeneration",
            {"text_config": DECODER, "vision_config": VISION, "image_token_index": 9},
            IMAGE,
        ),
        (
            "Gemma3ForConditionalGeneration",
            {
                "text_config": DECODER,
                "vision_config": VISION | {"vision_use_head": False},
                "image_token_index": 9,
                "mm_tokens_per_image": 4,
            },
            IMAGE,
        ),
    ],
)
def test_a_saved_model(assert_serves, project, name, keys, inputs):
    kind = getattr(transformers, name)
    kind(kind.config_class(**keys)).bfloat16().save_pretrained(folder := project.folder / "model")
    found, taken = assert_serves(folder, kind.from_pretrained(folder), inputs)
    assert found["served_bytes"] == taken.taken_bytes


def test_layers_that_transformers_keeps_in_float32(assert_serves, project):
    config = transformers.T5Config(d_model=32, d_ff=48, num_layers=1, vocab_size=100)
    transformers.T5ForConditionalGeneration(config).half().save_pretrained(folder := project.folder / "model")
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    assert {each.dtype for each in model.parameters()} == {torch.float16, torch.float32}
    assert_serves(folder, model, TEXT | {"decoder_input_ids": TOKENS})
