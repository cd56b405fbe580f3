"""examples/launch.cpp: an artifact runs in a process that has no Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.support import DEFAULT, HALVES, ROOT


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Builds the program, and runs it on the CUDA runtime that torch loaded."""
    runtime = re.search(r"(/.*)/libcudart\.so\.13", Path("/proc/self/maps").read_text())
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(sys.path)}
    for name in ("LIBRARY_PATH", "LD_LIBRARY_PATH"):
        environment[name] = os.pathsep.join(filter(None, [runtime and runtime[1], os.environ.get(name)]))

    def run(*arguments):
        return subprocess.run([*map(str, arguments)], env=environment, capture_output=True, text=True, timeout=300)

    program = tmp_path_factory.mktemp("cpp") / "launch"
    built = run("sh", ROOT / "examples/build_launch.sh", program)
    assert built.returncode == 0, built.stdout + built.stderr
    return lambda plan, *rest: run(program, DEFAULT / plan.artifact.id / "kernel.so", *rest, *plan.schedule)


def plain_plan(kernels, dtype, m, n, k):
    call = "linear", *(torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    best = kernels.find(*call, arch=kernels.device(), where=lambda each: each.epilogue is None)[0]
    return kernels.plan(*call, arch=kernels.device(), artifact=best)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 512, 4096), (300, 520, 264), (2048, 2048, 128)])
def test_a_cpp_program_launches_an_artifact(default, launch, dtype, m, n, k):
    done = launch(plain_plan(default, dtype, m, n, k), str(dtype).removeprefix("torch."), m, n, k)
    assert (done.returncode, done.stdout) == (0, f"{m * n} of {m * n} results are right\n"), done.stderr


def test_the_entry_refuses_a_cpp_caller_with_the_wrong_dtype(default, launch):
    done = launch(plain_plan(default, torch.bfloat16, 64, 64, 64), "float16", 64, 64, 64)
    assert done.returncode == 1 and "bfloat16" in done.stderr, done.stderr
