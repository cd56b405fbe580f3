"""Configs as checkpoints have them. A key that is missing takes transformers' default."""


def decoder(kind, hidden, inner, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary, "num_hidden_layers": 2}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": kind, "dtype": "bfloat16"} | sizes | attention | others


def default(kind, **others):
    return {"model_type": kind, "dtype": "bfloat16"} | others


LLAMA = decoder("llama", 4096, 14336, 32, 8, 128256)
QWEN2 = decoder("qwen2", 3584, 18944, 28, 4, 152064)
QWEN3 = decoder("qwen3", 1024, 3072, 16, 8, 151936, head_dim=128)
GEMMA = decoder("gemma", 2048, 16384, 8, 1, 256000, hidden_act="gelu", hidden_activation=None)
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 2}
GEMMA3 = {
    "model_type": "gemma3",
    "torch_dtype": "float16",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2},
    "vision_config": SIGLIP | {"vision_use_head": False},
}
LLAVA = default("llava", text_config=LLAMA)
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 2, "vocab_size": 50257}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
DEEPSEEK = default("deepseek_v3", quantization_config=BLOCK_FP8)
