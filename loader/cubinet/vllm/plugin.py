"""The entry point. vLLM calls it in each of its processes, whether or not an engine there asks for Cubinet."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.config import VllmConfig

from cubinet.vllm import releases
from cubinet.vllm.options import is_asked_for


@cache
def register() -> None:
    """Look at each engine's config: where it is made, so that mistakes are reported there, and in each worker."""
    _after(VllmConfig, "__post_init__", _prepare)
    if releases.is_supported():
        from vllm.v1.worker.worker_base import WorkerBase

        _after(WorkerBase, "__init__", lambda worker: _prepare(worker.vllm_config))


def _after(owner: type, name: str, then: Callable[[Any], None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        then(self)

    setattr(owner, name, followed)


def _prepare(config: VllmConfig) -> None:
    if is_asked_for(config):
        releases.installed()  # first, since the import below holds only for a supported release
        from cubinet.vllm import engine

        engine.prepare(config)
