"""The release's bundle and its docs' examples, under today's loader. `make test-bundle` leaves both in build/."""

import pytest
import torch

import cubinet
import cubinet.inductor
from tests.gpu.support import DEFAULT, ROOT, assert_close
from tests.released import calls
from tests.released.release import WITH_PYTHON
from tests.support import code_blocks

RELEASED = ROOT / "build/released"


@pytest.fixture(scope="module")
def released():
    return cubinet.load(RELEASED / "bundle")


@pytest.mark.parametrize("name", calls.NAMES)
def test_every_plan_matches_torch(released, name):
    op, args, kwargs, expected, error = calls.make(name, "cuda")
    # `out` is given, and spoiled before each run: a fresh one could hold the last plan's result.
    out = args[-1] if op == "run" else kwargs.setdefault("out", getattr(released, op)(*args, **kwargs))
    peak = kwargs.get("operands", {}).get("peak")
    plans = released.plans(op, *args, **kwargs)
    assert plans
    for run in [getattr(released, op), *plans]:
        out.fill_(torch.nan)
        if peak is not None:
            peak.fill_(torch.nan)
        run(*args, **kwargs)
        if error is None:
            assert torch.equal(out, expected)
        else:
            assert_close(out, expected, error)
        if peak is not None:
            assert_close(peak, expected.amax(1, keepdim=True), error)


def test_every_artifact_loads(released):
    assert released.preload() == len(released.find())


@pytest.mark.parametrize("page", WITH_PYTHON)
def test_the_examples_run_and_miss_nothing(page, tmp_path, monkeypatch):
    (tmp_path / "artifacts").symlink_to(DEFAULT)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks(RELEASED / page, "python")), names := {})
    hits, misses = names["kernels"].stats()
    assert hits and not misses


def test_the_example_of_a_stand_in():
    kernels = cubinet.load(RELEASED / "bundle")
    names = {"torch": torch, "cubinet": cubinet, "kernels": kernels, "model": lambda x, y: x + y}
    exec(*code_blocks(RELEASED / "docs/custom.md", "py"), names)
    x, y = torch.randn(2, 128, 128, device="cuda").unbind()
    assert torch.equal(names["compiled"](x.clone(), y.clone()), x + y)
    assert kernels.stats().hits
