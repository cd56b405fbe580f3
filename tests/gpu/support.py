"""What the GPU tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
DEFAULT, EXTRA = ROOT / "artifacts", ROOT / "build/test-bundle"
HALVES = [torch.bfloat16, torch.float16]


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def small_integers(*shape, dtype=torch.float16, largest=1):
    return torch.randint(-largest, largest + 1, shape, device="cuda").to(dtype)


def laid_out(tensor, layout):
    return tensor.mT.contiguous().mT if layout == "column" else tensor.contiguous()


def bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def assert_close(found, expected, error=2e-5):
    """`expected` is float64. Allows the result's rounding, and `error` of a typical value."""
    typical = expected.square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(
        found.double(), expected, rtol=torch.finfo(found.dtype).eps + error, atol=error * typical
    )


def every_artifact(kernels, op, *args, **kwargs):
    """A plan for each artifact that serves the call."""
    found = kernels.find(op, *args, **kwargs)
    assert found, kernels.explain(op, *args, **kwargs)
    return [kernels.plan(op, *args, artifact=artifact, **kwargs) for artifact in found]


def run_python(*arguments, prefix=(), **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    done = subprocess.run(
        [*prefix, sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
