"""One vLLM engine with random weights, in a process of its own. It times whatever `benchmarks.engine` asks for."""

import json
import os
import random
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

BATCHES = (1, 16, 64)
STEPS = 100
_PROFILED_STEPS = 20
_BUSIEST = 16


class Setup(NamedTuple):
    config: dict[str, Any]  # the model's
    arguments: dict[str, Any]  # for `vllm.LLM`
    environment: dict[str, str]


class Work(NamedTuple):
    batch: int
    prompt: int  # tokens for each sequence
    generated: int
    is_profiled: bool = False


PREFILL = Work(1, 4096, 1)


def decoding(batch: int) -> tuple[Work, Work]:
    """The second takes `STEPS` steps more than the first, and is otherwise the same."""
    return Work(batch, 32, 4), Work(batch, 32, 4 + STEPS)


def profiled(batch: int) -> Work:
    return Work(batch, 1, _PROFILED_STEPS, is_profiled=True)


def isolated(caches: Path) -> dict[str, str]:
    """The environment of an engine that stays in its process, off the network, and out of others' caches."""
    return {
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
        "DG_JIT_CACHE_DIR": str(caches / "deep_gemm"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing it starts compilers, which no engine here needs
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def compiled_gemms(caches: Path) -> int:
    """How many kernels DeepGEMM has compiled."""
    return len([*caches.glob("deep_gemm/**/*.cubin")])


def serve(setup: Setup, folder: Path, log: Path, parent: Connection) -> None:
    """Says when it starts the engine, how long that took, and when it is warm. Then it answers each `Work`."""
    os.setsid()  # so that it can be stopped together with its compilers
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(isolated(folder) | setup.environment)
    (folder / "config.json").write_text(json.dumps(setup.config))
    from vllm import LLM  # it reads the environment

    parent.send(None)
    start = time.perf_counter()
    engine = LLM(str(folder), **_arguments(setup))
    parent.send(time.perf_counter() - start)
    if "additional_config" in setup.arguments and "cubinet.vllm.engine" not in sys.modules:
        raise RuntimeError("vLLM did not find the plugin: install cubinet beside it")

    for work in (PREFILL, *(decoding(batch)[0] for batch in BATCHES)):
        _time(engine, work)
    parent.send(None)
    while True:
        work = parent.recv()
        parent.send(_profile(engine, work) if work.is_profiled else _time(engine, work))


def _arguments(setup: Setup) -> dict[str, Any]:
    compilation = {"cudagraph_capture_sizes": [*BATCHES]} | setup.arguments.get("compilation_config", {})
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": max(BATCHES),
        "max_model_len": PREFILL.prompt + 16,
        "max_num_batched_tokens": 8192,  # as `vllm serve` has it on Hopper
        "kv_cache_memory_bytes": 3 * 2**29,
        "gpu_memory_utilization": 0.02,  # with the cache's size given, this is only how much must be free
        **setup.arguments,
        "compilation_config": compilation,
    }


def _time(engine: Any, work: Work) -> float:
    """In ms."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(1000), k=work.prompt)} for _ in range(work.batch)]
    greedy = SamplingParams(temperature=0, max_tokens=work.generated, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    engine.generate(prompts, greedy, use_tqdm=False)
    return 1000 * (time.perf_counter() - start)


def _profile(engine: Any, work: Work) -> list[dict[str, Any]]:
    """For each step. A kernel that starts early and waits for the one before it counts that wait too."""
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        _time(engine, work)
    kernels = sorted(profile.key_averages(), key=lambda kernel: kernel.device_time_total, reverse=True)
    return [
        {
            "kernel": kernel.key[:100],
            "us": round(kernel.device_time_total / work.generated, 1),
            "launches": round(kernel.count / work.generated, 1),
        }
        for kernel in kernels[:_BUSIEST]
    ]
