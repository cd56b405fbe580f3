"""The benchmark of whole engines, on a stand-in for vLLM whose times are known."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, write

VLLM = """
import os, sys, time
from pathlib import Path
from types import SimpleNamespace as SamplingParams

clock = 0
time.perf_counter = lambda: clock

class LLM:
    def __init__(self, model, additional_config=None, broken=False, **arguments):
        global clock
        assert not broken, "it is broken"
        clock += 1
        self.step = 0.004 if additional_config else 0.005
        if additional_config:
            sys.modules["cubinet.vllm.engine"] = None
        elif os.environ.get("VLLM_DEEP_GEMM_WARMUP") != "skip":
            kernel = Path(os.environ["DG_JIT_CACHE_DIR"], "cache/first/kernel.cubin")
            kernel.parent.mkdir(parents=True)
            kernel.touch()
            time.sleep(600)

    def generate(self, prompts, sampling, use_tqdm):
        global clock
        clock += 0.1 + self.step * sampling.max_tokens
"""


def test_it_compares_those_that_start_and_reports_those_that_do_not(tmp_path):
    write(tmp_path / "vllm.py", VLLM)
    arguments = ["llama-8b.fp8-block", "--logs", tmp_path, "--also", "broken", '{"broken": true}']
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.engine", *arguments],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    results = {}
    for line in map(json.loads, done.stdout.splitlines()):
        results.setdefault(line["engine"], {}).update(line)

    assert results["stock"]["not_ready_after_s"] >= 2.1
    assert (results["stock"]["compiled_gemms"], results["cubinet"]["compiled_gemms"]) == (1, 0)
    assert results["cubinet"]["ms"] == {"step_1": 4, "step_16": 4, "step_64": 4, "prefill": 104}
    assert results["cubinet"]["speedup"]["step_16"] == pytest.approx(1.25)
    assert results["broken"]["failed"][-1] == "AssertionError: it is broken"
    assert done.returncode == 1
