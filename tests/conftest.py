"""The CPU tests' fixtures. GPU tests carry the `gpu` marker, and are skipped, and counted, where there is no GPU."""

from pathlib import Path

import pytest
import torch

import cubinet
from cubinet_aot.build import pool
from tests.support import DATA, FAKE_WORKER, MANIFESTS, PYTHONPATH, Project, gemm_entry, synthetic_bundle, write

GPU_TESTS = Path(__file__).parent / "gpu"
NO_GPU = "there is no GPU"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(GPU_TESTS):
            item.add_marker(pytest.mark.gpu)
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason=NO_GPU))


def pytest_terminal_summary(terminalreporter):
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if NO_GPU in str(report.longrepr)]
    if skipped:
        terminalreporter.write_sep("=", f"{len(skipped)} GPU tests were skipped: {NO_GPU}", yellow=True)


@pytest.fixture(scope="session", autouse=True)
def workers_use_this_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", PYTHONPATH)
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Its builds do everything but compile."""
    monkeypatch.setattr(pool, "WORKER", FAKE_WORKER)
    return Project(tmp_path)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A project with three variants that were really compiled. Tests copy it before they change it."""
    project = Project(tmp_path_factory.mktemp("compiled"))
    write(project.folder / "mine.py", (DATA / "mine.py").read_text())
    project.write(
        gemm_entry(name="hopper", family="hopper", tile=[128, 64]),
        gemm_entry(name="fused", dtype="float16", epilogue="mine.py:scaled_relu"),
        gemm_entry(name="plain"),
    )
    project.first_report = project.build("-j", 1)
    return project


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """Opens a synthetic bundle of some of the shipped manifests, by their names."""
    folders = {}

    def load(*names, **options):
        for name in set(names) - set(folders):
            folders[name] = synthetic_bundle(tmp_path_factory.mktemp(name), MANIFESTS / f"{name}.toml")
        return cubinet.load(*(folders[name] for name in names), **options)

    return load
