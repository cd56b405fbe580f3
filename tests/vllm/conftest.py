"""These tests need vLLM: see `make test-vllm`. With a GPU they run whole engines; without one, vLLM's models."""

import importlib.util

import torch

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
elif torch.cuda.is_available():
    collect_ignore = ["cpu"]
