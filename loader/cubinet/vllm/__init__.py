"""The vLLM plugin. vLLM calls `plugin.register`; docs/vllm.md says what follows."""
