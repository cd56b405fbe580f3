"""Fitting the cost model, to times that the model itself made up."""

import itertools
import math
import random

import msgspec
import pytest

from benchmarks import fit
from cubinet.ops.gemm.cost import CONSTANTS
from cubinet.selection.device import Device

DEVICE = Device.typical("sm_90")
SHIPPED = fit.MODELS
CHANGES = {
    "dense": {"launch": 1.3, "tensor_cores": 1.2, "latency": 1.25, "memory": 1.15, "fma_rate": 0.8, "cluster": 1.5},
    "grouped": {"tensor_cores": 1.2, "memory": 1.15, "ragged": 1.3, "l2_rate": 0.8},
    "packed": {"launch": 1.3, "tensor_cores": 1.2, "memory": 1.15},
}
TRUE = {
    name: shipped._replace(**{key: getattr(shipped, key) * factor for key, factor in CHANGES[name].items()})
    for name, shipped in SHIPPED.items()
}


def title(sample):
    return sample.case.kind.model


@pytest.fixture(scope="module")
def planned(shipped):
    """With each plan's own estimate for its time."""
    kernels, measurements = shipped("default", "quantized", "moe", "packed"), fit.Measurements(DEVICE)
    for case in itertools.islice(fit.cases(seed=0), 240):
        plans = fit.Call(case, "meta").plans(kernels, DEVICE)
        measurements.add(case, plans, [plan.estimate for plan in plans])
    return measurements


@pytest.fixture(scope="module")
def measured(planned):
    """On a GPU that follows `TRUE`, with a little noise."""
    generator, samples = random.Random(0), []
    for sample in planned.samples:
        (times,) = fit.estimates(planned, [sample], TRUE[title(sample)])
        timings = [
            timing._replace(microseconds=time * math.exp(generator.gauss(0, 0.005)))
            for timing, time in zip(sample.timings, times, strict=True)
        ]
        samples.append(sample._replace(timings=timings))
    return msgspec.structs.replace(planned, samples=samples)


def test_the_model_that_is_fitted_is_the_one_that_chooses(planned):
    assert {sample.case.kind for sample in planned.samples} == set(fit.KINDS)
    for sample in planned.samples:
        (estimates,) = fit.estimates(planned, [sample], SHIPPED[title(sample)])
        assert estimates[0] == sample.timings[0].microseconds


@pytest.mark.parametrize("name", SHIPPED)
def test_changed_constants_are_recovered(measured, name):
    training, held_out = fit.split([sample for sample in measured.samples if title(sample) == name])
    assert held_out and not {sample.case for sample in training} & {sample.case for sample in held_out}
    fitted = fit.fit(measured, training, SHIPPED[name])
    for key in CHANGES[name]:
        assert getattr(fitted, key) == pytest.approx(getattr(TRUE[name], key), rel=0.05), key
    before, after = (fit.quality(measured, held_out, each) for each in (SHIPPED[name], fitted))
    assert after.error < 0.01 and before.error > 0.1
    assert after.mean_loss < 0.01


def test_a_wrong_choice_counts_as_a_loss(planned):
    case, (first, second, *_) = planned.samples[0]
    wrong = fit.Sample(case, [first._replace(microseconds=12.1), second._replace(microseconds=10.0)])
    right = fit.Sample(case, [first._replace(microseconds=10.0), second._replace(microseconds=12.1)])
    quality = fit.quality(planned, [wrong, right], CONSTANTS)
    assert (quality.mean_loss, quality.worst_loss) == pytest.approx((0.1, 0.21))


def test_solving_from_a_file(measured, tmp_path, capsys):
    (file := tmp_path / "fit.json").write_bytes(
        msgspec.json.encode(msgspec.structs.replace(measured, samples=measured.samples[:10]))
    )
    fit.main(["solve", str(file)])
    printed = capsys.readouterr().out
    assert "8 shapes, 2 held out" in printed and "grouped: 2 shapes are too few" in printed
    rows = [line.split() for line in printed.splitlines()]
    assert set(CONSTANTS._fields) <= {row[0] for row in rows if row}
    assert [row[2] for row in rows if row[:2] == ["held", "out"]] == ["shipped", "fitted"]
