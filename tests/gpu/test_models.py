import copy
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import cubinet
from tests.gpu.support import DEFAULT, normal, run_python


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_locked_down_worker_is_as_accurate_as_stock_torch(name):
    with tempfile.TemporaryDirectory() as folder:
        bundle = shutil.copytree(DEFAULT, Path(folder, "bundle"))
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555)
        print(run_python("-m", "tests.gpu.locked_down", name, str(bundle)))


class Doubling(torch.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_accelerate_reports_what_it_left_and_keeps_training_working():
    layers = {
        "taken": torch.nn.Linear(64, 64),
        "own": Doubling(64, 64),
        "wide": torch.nn.Linear(64, 64),
        "host": torch.nn.Linear(64, 64),
    }
    model, kernels, x = torch.nn.ModuleDict(layers).cuda().bfloat16(), cubinet.load(DEFAULT), normal(3, 64)
    model["wide"].double(), model["host"].cpu()
    report = cubinet.accelerate(model, kernels)
    assert report.taken == ["taken"] and "forward of its own" in report.left["own"]
    assert "float64" in report.left["wide"] and "on cpu" in report.left["host"]

    model["taken"](x).sum().backward()
    assert model["taken"].weight.grad is not None and not kernels.stats().hits
    twin = copy.deepcopy(model)["taken"]
    with torch.no_grad():
        twin.weight.zero_()
        assert torch.equal(twin(x), twin.bias.expand(3, 64)) and sum(kernels.stats().hits.values()) == 1
