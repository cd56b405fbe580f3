"""A CUDA 12 bundle beside a CUDA 13 torch. `make test-bundle-cu12` builds it, which `make test` does not."""

import os

import pytest
import torch

import cubinet
from cubinet_aot.verify.qualify import qualify_all
from tests.gpu.support import DEFAULT, ROOT, run_python, small_integers

BUNDLE, LIBRARIES = ROOT / "build/cuda12/bundle", ROOT / "build/cuda12/lib"
pytestmark = pytest.mark.skipif(not BUNDLE.parent.exists(), reason="run `make test-bundle-cu12` first")


def run_with_runtime(function):
    """In a new process, because the library path is read at start-up."""
    path = os.pathsep.join(filter(None, [str(LIBRARIES), os.environ.get("LD_LIBRARY_PATH")]))
    run_python("-c", f"import tests.gpu.test_cuda12 as tests; tests.{function.__name__}()", LD_LIBRARY_PATH=path)


def qualify_the_bundle():
    kernels = cubinet.load(BUNDLE)
    assert 12 in kernels.device().runtimes, kernels.device()
    assert {artifact.toolchain.cuda for artifact in kernels.find()} == {12}
    count, faults = qualify_all(kernels, lambda *_: None)
    assert (count, faults) == (len(kernels.find()), []), (count, faults)


def choose_between_bundles():
    own, src = int(torch.version.cuda.partition(".")[0]), small_integers(512, 384).mT
    for paths in ((BUNDLE, DEFAULT), (DEFAULT, BUNDLE)):
        kernels = cubinet.load(*paths)
        # Both bundles have the same copies, so only the runtime tells them apart.
        found = kernels.find("copy", src)
        assert {artifact.toolchain.cuda for artifact in found} == {12, 13}, kernels.explain("copy", src)
        assert kernels.plan("copy", src).artifact.toolchain.cuda == own, kernels.explain("copy", src)
        for artifact in found:
            assert torch.equal(kernels.plan("copy", src, artifact=artifact)(src), src), artifact.name


def test_every_cuda_12_artifact_matches_the_reference():
    run_with_runtime(qualify_the_bundle)


def test_torchs_own_major_is_preferred():
    run_with_runtime(choose_between_bundles)
