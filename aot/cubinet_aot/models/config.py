"""The linear layers of a Hugging Face model on one GPU, from its config.json."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from cubinet.format.dtypes import FLOATS
from cubinet.ops.gated_linear.spec import GATES
from cubinet.ops.gemm.problem import MAX_EXTENT
from cubinet_aot.errors import ManifestError
from cubinet_aot.families.values import flag, not_among, number, word
from cubinet_aot.manifest.file import at_key
from cubinet_aot.manifest.workload import Case

_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA2 = _GEMMA | {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4}
# What transformers assumes for a key that is left out. A nested text_config omits even sizes that equal these.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "gemma": _GEMMA | {"num_key_value_heads": 16},
    "gemma2": _GEMMA2 | {"vocab_size": 256000},
    "gemma3_text": _GEMMA2 | {"vocab_size": 262208},
    "gpt2": {"activation_function": "gelu_new"},
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
_TOWER_KEY = re.compile(r"(vision|visual|audio|speech|video|image)_config")
_VOCABULARY_PADDING = 64  # as in vLLM and SGLang


class Model(NamedTuple):
    """`fused` has the layers as serving engines run them, and `separate` as transformers does."""

    title: str
    fused: list[Case]
    separate: list[Case]
    left_out: list[str]  # the parts of the model whose layers are in neither


class _Config:
    """Checked values of a config, for one of `tp` GPUs."""

    def __init__(self, path: Path, values: dict[str, Any], tp: int) -> None:
        self.path, self.values, self.tp = path, values, tp

    def size(self, key: str, default: int | None = None) -> int:
        if (value := default if self.values.get(key) is None else self.values[key]) is None:
            raise ManifestError(f"{self.path}: the key {key} is missing")
        with at_key(str(self.path), key):
            return number(range(1, MAX_EXTENT + 1))(value)

    def share(self, key: str, default: int | None = None) -> int:
        if (size := self.size(key, default)) % self.tp:
            raise ManifestError(f"{self.path}: {key} is {size}, which --tp {self.tp} does not divide")
        return size // self.tp

    def flag(self, key: str) -> bool:
        with at_key(str(self.path), key):
            return self.values.get(key) is not None and flag(self.values[key])

    def activation(self, key: str, default: str) -> str:
        """One that no epilogue has is left to the caller."""
        return _ACTIVATIONS.get(str(self.values.get(key) or default), "none")


def _layer(name: str, n: int, k: int, **options: Any) -> Case:
    return Case.of((n, k), 1, **options)._replace(name=name)


def _changed(case: Case, **keys: Any) -> Case:
    return case._replace(workload=case.workload._replace(**keys))


def _decoder(config: _Config, kind: str) -> tuple[list[Case], list[Case]]:
    """Llama and its relatives."""
    hidden, heads, tp = config.size("hidden_size"), config.size("num_attention_heads"), config.tp
    head_dim, kv_heads = config.size("head_dim", hidden // heads), config.size("num_key_value_heads", heads)
    q, inner = config.share("num_attention_heads") * head_dim, config.share("intermediate_size")
    if kv_heads % tp and tp % kv_heads:
        raise ManifestError(
            f"{config.path}: num_key_value_heads is {kv_heads}, which can be neither split nor replicated for --tp {tp}"
        )
    kv = max(1, kv_heads // tp) * head_dim
    out_bias = kind not in ("qwen2", "mistral") and config.flag("attention_bias")
    qkv_bias, mlp_bias = kind == "qwen2" or out_bias, kind == "llama" and config.flag("mlp_bias")
    # The first Gemma's configs say hidden_act = "gelu", and mean the tanh form.
    is_gemma = kind.startswith("gemma")
    gate = config.activation("hidden_activation", "gelu_new") if is_gemma else config.activation("hidden_act", "silu")
    gated = {"op": "gated_linear", "activation": gate} if gate in GATES and not mlp_bias else {"bias": mlp_bias}
    out, down = _layer("o_proj", hidden, q, bias=out_bias), _layer("down_proj", hidden, inner, bias=mlp_bias)
    fused = [
        _layer("qkv_proj", q + 2 * kv, hidden, bias=qkv_bias),
        out,
        _layer("gate_up_proj", 2 * inner, hidden, **gated),
        down,
    ]
    separate = [
        *(_layer(name, n, hidden, bias=qkv_bias) for name, n in (("q_proj", q), ("k_proj", kv), ("v_proj", kv))),
        out,
        *(_layer(name, inner, hidden, bias=mlp_bias) for name in ("gate_proj", "up_proj")),
        down,
    ]
    return fused, separate


def _gpt2(config: _Config) -> tuple[list[Case], list[Case]]:
    """Transformers' Conv1D keeps its weights as (K, N); engines transpose them as they load."""
    hidden = config.size("n_embd")
    config.share("n_head")
    width, inner = config.share("n_embd"), config.share("n_inner", 4 * hidden)
    fused = [
        _layer("attn.c_attn", 3 * width, hidden, bias=True),
        _layer("attn.c_proj", hidden, width, bias=True),
        _layer("mlp.c_fc", inner, hidden, bias=True, activation=config.activation("activation_function", "gelu_new")),
        _layer("mlp.c_proj", hidden, inner, bias=True),
    ]
    return fused, [
        _changed(case, b_layout="row", activation="none")._replace(name=f"{case.name} (Conv1D)") for case in fused
    ]


def _load(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{path}: is not valid JSON: {error}") from error
    if not isinstance(values, dict) or "model_type" not in values:
        raise ManifestError(f"{path}: has no model_type, so it is not a Hugging Face model's config.json")
    return values


def _quantization_mark(path: Path, values: dict[str, Any]) -> str | None:
    """What says that the checkpoint is quantized. Each tool has a way of its own."""
    for key in _QUANTIZATION_KEYS:
        if values.get(key):
            return f"a {key}"
    for name in _QUANTIZATION_FILES:
        if (path.parent / name).exists():
            return f"{name} beside it"
    return None


def _towers(values: dict[str, Any]) -> list[str]:
    matches = (_TOWER_KEY.fullmatch(key) for key, value in values.items() if value is not None)
    return [f"the {match[1]} tower ({match[0]}), whose calls kernels.record() can add" for match in matches if match]


def _language_model(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(text := values.get("text_config"), dict):
        shared = {key: values[key] for key in ("dtype", "torch_dtype", *_QUANTIZATION_KEYS) if values.get(key)}
        values = {"model_type": values["model_type"]} | text | shared
    kind = "gemma3_text" if values["model_type"] == "gemma3" else str(values["model_type"])
    if experts := next((key for key in _EXPERT_COUNTS if values.get(key)), None):
        raise ManifestError(
            f"{path}: is a mixture of experts ({experts} = {values[experts]!r:.20}), which init does not describe; "
            "write its manifest by hand, with grouped = true for the experts"
        )
    if kind not in _DEFAULTS:
        raise ManifestError(f"{path}: model_type: {not_among(kind, _DEFAULTS)}")
    return _DEFAULTS[kind] | values | {"model_type": kind}


def config_file(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def read(path: Path, tp: int, dtype: str | None = None) -> Model:
    path = config_file(path)
    whole = _load(path)
    values = _language_model(path, whole)
    if dtype is None and (mark := _quantization_mark(path, values)):
        raise ManifestError(
            f"{path}: has {mark}, so the checkpoint is quantized, which init does not describe; "
            "give --dtype to serve it dequantized"
        )
    with at_key(*(("init", "--dtype") if dtype else (str(path), "dtype"))):
        dtype = word(*FLOATS)(dtype or values.get("dtype") or values.get("torch_dtype") or "bfloat16")
    config, kind = _Config(path, values, tp), values["model_type"]
    fused, separate = _gpt2(config) if kind == "gpt2" else _decoder(config, kind)
    hidden, vocabulary = config.size("n_embd" if kind == "gpt2" else "hidden_size"), config.size("vocab_size")
    step = math.lcm(_VOCABULARY_PADDING, tp)
    padded, plain = -(-vocabulary // step) * step // tp, -(-vocabulary // tp)
    fused.append(_layer("lm_head" if padded == plain else "lm_head (padded)", padded, hidden))
    separate.append(_layer("lm_head", plain, hidden))
    fused, separate = ([_changed(case, dtype=dtype) for case in cases] for cases in (fused, separate))
    return Model(f"{kind} in {dtype} with tp = {tp}", fused, separate, _towers(whole))
