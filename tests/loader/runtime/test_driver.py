"""The driver's answers are checked, and its failures are put in words. The driver and the runtime are mocks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as bindings

import cubinet
from cubinet import LaunchError
from cubinet.runtime import driver, ffi
from tests.support import ROOT, synthetic_bundle

SUCCESS, FAILURE = bindings.CUresult.CUDA_SUCCESS, bindings.CUresult.CUDA_ERROR_NOT_INITIALIZED


def resource(count, **more):
    return SimpleNamespace(sm=SimpleNamespace(smCount=count, **more))


@pytest.fixture
def answer(monkeypatch):
    """Sets what a driver function returns. At first, this thread has a context on all of GPU 0, of two."""

    def answer(function, value, status=SUCCESS):
        monkeypatch.setattr(bindings, function, lambda *args: (status, value))

    monkeypatch.setattr(bindings, "cuDeviceGet", lambda ordinal: (SUCCESS, ordinal))
    answer("cuDriverGetVersion", 13000)
    answer("cuDeviceGetAttribute", 227 * 1024)
    answer("cuCtxGetCurrent", 0xC0)
    answer("cuCtxGetDevice", 0)
    answer("cuCtxGetDevResource", resource(132))
    answer("cuDeviceGetDevResource", resource(132))
    return answer


@pytest.mark.parametrize(
    ("function", "question"),
    [
        ("cuDriverGetVersion", driver.version),
        ("cuCtxGetCurrent", driver.has_context),
        ("cuDeviceGet", lambda: driver.most_shared_memory(0)),
        ("cuDeviceGetAttribute", lambda: driver.most_shared_memory(0)),
        ("cuCtxGetDevice", lambda: driver.partition(0)),
        ("cuCtxGetDevResource", lambda: driver.partition(0)),
        ("cuDeviceGetDevResource", lambda: driver.partition(1)),
    ],
)
def test_an_error_code_raises(answer, function, question):
    question()
    answer(function, None, FAILURE)
    with pytest.raises(LaunchError, match=f"{function} failed with CUDA_ERROR_NOT_INITIALIZED"):
        question()


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (resource(4), (4, 4)),
        (resource(16), (16, 8)),
        (resource(16, smCoscheduledAlignment=2), (16, 2)),
        (resource(16, smCoscheduledAlignment=0), (16, 8)),
    ],
)
def test_a_contexts_partition_bounds_its_clusters_on_its_own_gpu(answer, own, expected):
    answer("cuCtxGetDevResource", own)
    assert (driver.partition(0), driver.partition(1)) == (expected, (132, 8))
    answer("cuCtxGetCurrent", 0)
    assert driver.partition(0) == (132, 8)


@pytest.fixture
def runtime(monkeypatch):
    library = mock.Mock()
    library.cudaGetErrorName.side_effect = {1: b"cudaErrorInvalidValue"}.get
    library.cudaGetErrorString.side_effect = {1: b"invalid argument"}.get
    monkeypatch.setattr(driver, "_runtime", lambda major: library)
    return library


def test_a_runtime_that_cannot_tell_its_version_raises(runtime):
    runtime.cudaRuntimeGetVersion.return_value = 1
    with pytest.raises(LaunchError, match="CUDA 13 runtime cannot tell its version: cudaErrorInvalidValue"):
        driver.has_runtime(13)


def test_a_failed_launch_of_a_users_kernel_says_what_to_check(runtime, emulator, monkeypatch, tmp_path):
    kernels = cubinet.load(synthetic_bundle(tmp_path, ROOT / "examples/add.toml"))
    entry = mock.Mock(side_effect=[RuntimeError("CUDA Error Code: 1"), None, RuntimeError("CUDA Error Code: 1")])
    monkeypatch.setattr(ffi, "entry", lambda artifact, catalog: entry)
    tensors = torch.ones(3, 4, 4).unbind()
    words = r"launch add/custom_add_\w+: cudaErrorInvalidValue \(invalid argument\)\. Check the grid, the block"
    with pytest.raises(LaunchError, match=words):
        kernels.run("add", *tensors)
    kernels.run("add", *tensors)
    with pytest.raises(LaunchError, match=words):  # now from the cached call
        kernels.run("add", *tensors)
    assert runtime.cudaGetLastError.call_count == 2  # or torch would blame its own next launch
