"""GPU tests carry the `gpu` marker. They are skipped, and counted, where there is no GPU."""

from pathlib import Path

import pytest
import torch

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
