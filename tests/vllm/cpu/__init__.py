"""vLLM settles its platform on first use, so that comes before any module here."""

from tests.vllm.cpu import platform

platform.install()
