"""Where `init` finds a model, and its dtype. The tests that name a model on the hub download its config."""

from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import Mamba2Config

from tests.aot.models.configs import GPT2, LLAMA, default
from tests.support import write

BERT = {"model_type": "bert", "num_hidden_layers": 1}


@pytest.fixture
def dtypes(calls):
    """In transformers, and in vLLM."""

    def run(model, *options):
        views = (calls(model, f"--layers={layers}", *options) for layers in ("separate", "fused"))
        return [{each.dtype for found in view.values() for each in found} for view in views]

    return run


@pytest.mark.parametrize(
    ("config", "options", "separate", "fused"),
    [
        (GPT2 | {"dtype": "float16"}, [], "float16", "float16"),
        (GPT2 | {"torch_dtype": "bfloat16"}, [], "bfloat16", "bfloat16"),
        (GPT2 | {"torch_dtype": None}, [], "float32", "bfloat16"),
        (BERT, [], "float32", "float16"),
        (LLAMA, ["--dtype=fp32"], "float32", "float32"),
    ],
)
def test_dtypes(dtypes, config, options, separate, fused):
    assert dtypes(config, *options) == [{separate}, {fused}]


def test_vllm_pools_a_sentence_transformer_in_float16(dtypes, project):
    write(project.folder / "modules.json", "[]")
    assert dtypes(GPT2) == [{"float32"}, {"float16"}]


def test_safetensors_give_the_dtype_that_a_config_lacks(dtypes, report, project):
    assert "so it is float32" in report(GPT2)["notes"][0]
    save_file({"norm": torch.ones(8), "steps": torch.arange(99)}, project.folder / "model-00001-of-00002.safetensors")
    save_file({"w": torch.ones(8, 8).half()}, project.folder / "model-00002-of-00002.safetensors", {"format": "pt"})
    assert dtypes(GPT2) == [{"float16"}, {"float16"}]
    assert dtypes(GPT2 | {"dtype": "bfloat16"}) == [{"bfloat16"}, {"bfloat16"}]


def test_weights_that_were_never_fetched_do_not_pass_for_float32(init, project):
    write(project.folder / "model.safetensors", "version https://git-lfs.github.com/spec/v1")
    result = init(GPT2)
    assert result.status == 2 and "model.safetensors: has no safetensors header" in result.err
    assert init(GPT2, "--dtype=float16").status == 0


def test_a_config_reads_the_same_however_it_was_saved(report, project):
    Mamba2Config(num_hidden_layers=1).save_pretrained(project.folder)  # it has an infinity
    config = project.folder / "config.json"
    text = config.read_text().replace("\n", "\r\n")
    report(project.folder)
    expected = project.manifest.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_bytes(text.encode(encoding))
        report(config)
        assert project.manifest.read_text() == expected


@pytest.mark.parametrize(("text", "cause"), [("{", "is not valid JSON"), ("[]", "is not a JSON object")])
def test_a_file_that_is_no_config(init, project, text, cause):
    result = init(write(project.folder / "config.json", text))
    assert result.status == 2 and cause in result.err


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", asked := mock.Mock(side_effect=OSError("no route")))
    return asked


@pytest.mark.parametrize("path", ["confg.json", "models/lama", "./lama", "a/b/c", "/no/such", "my model", "models"])
def test_a_mistyped_path_is_not_sent_to_the_hub(init, project, monkeypatch, no_hub, path):
    monkeypatch.chdir(project.folder)
    (project.folder / "models").mkdir()
    result = init(path)
    assert result.status == 2 and "No such file or directory" in result.err and not no_hub.called


def test_a_name_that_is_nowhere(init, no_hub):
    result = init("nobody/nothing")
    assert result.status == 2 and "nobody/nothing: is no file or folder" in result.err and "no route" in result.err


def test_without_the_hub_its_cache_serves(report, request):
    expected = report(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    request.getfixturevalue("no_hub")
    assert report(name) == expected


def test_the_hub_gives_gpt2s_dtype_and_no_weights(report, project, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache := project.folder / "hub"))
    found = report("openai-community/gpt2")
    assert found["bytes"] == 4 * 124_439_808
    assert found["notes"] == ["fused layers are in bfloat16, as vLLM serves this model; --dtype sets another"]
    assert [path.name for path in cache.glob("*/snapshots/*/*")] == ["config.json"]


OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | OWN_CODE | {"architectures": ["Model"]}, None),
        (default("llava", text_config=LLAMA | OWN_CODE), None),
        (default("own") | OWN_CODE, "never runs a checkpoint's own code"),
        (default("llava", text_config=default("own") | OWN_CODE), "cannot build this llava model"),
    ],
)
def test_a_checkpoints_own_code_is_never_run_or_asked_about(init, project, monkeypatch, config, cause):
    mark = project.folder / "ran"
    write(project.folder / "own.py", f"open({str(mark)!r}, 'w').close()")
    monkeypatch.setattr("builtins.input", prompt := mock.Mock(return_value="y"))
    result = init(config | {"_name_or_path": str(project.folder)})
    assert not mark.exists() and not prompt.called
    assert (result.status == 2 and cause in result.err) if cause else result.status == 0


def test_a_kernel_that_a_config_names_is_not_fetched(init, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fetch := mock.Mock())
    named = {"attn_implementation": "someone/kernel"}
    assert init(default("llava", text_config=LLAMA | named) | named).status == 0
    assert not fetch.called
