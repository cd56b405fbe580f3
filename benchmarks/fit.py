"""Fits the constants of the GEMM's cost model, for dense, grouped and packed calls.

    python -m benchmarks.fit measure --seconds 600   # on a GPU: times every plan of random shapes
    python -m benchmarks.fit solve                   # anywhere: least squares on the logarithm of those times

`solve` prints the constants and changes no file. They go in loader/cubinet/ops/gemm/cost.py.
"""

import argparse
import copy
import itertools
import math
import random
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy
import torch
from scipy.optimize import least_squares

import cubinet
from cubinet.ops.gemm.cost import CONSTANTS, GROUPED_CONSTANTS, PACKED_CONSTANTS, Constants, Profile
from cubinet.ops.packed import Form, packing_named
from cubinet.selection.device import Device
from cubinet_aot.tune.timing import copies_for, launches_for, time_interleaved
from cubinet_aot.verify.samples import packed

_MOST_WORK = 2**37  # 16-bit multiply-adds: the slowest plans of a larger shape would use up the budget
_MOST_WEIGHTS = 2**29
_FLOAT32_WORK = 16  # times that of a 16-bit multiply-add
_ROUNDS = 3

_HELD_OUT = 4  # one shape in this many
_RELEVANT = 2.0  # times a shape's best; a slower plan only has to lose, so its error would mislead the fit
_PULL = 0.1  # towards the shipped constants, so that one which the shapes hardly test stays where it is
_AT_MOST_ONE = ("closeness", "idle_gain", "saturation")


class Kind(NamedTuple):
    """A sort of call. Between them, these exercise every constant."""

    op: str
    dtype: str
    scaling: str | None = None
    fast_accumulate: bool = False
    activation: str | None = None
    weights: str | None = None  # a packed format

    @property
    def model(self) -> str:
        return "grouped" if self.op == "grouped_gemm" else "packed" if self.weights else "dense"


KINDS = (
    Kind("linear", "bfloat16"),
    Kind("grouped_gemm", "bfloat16"),
    Kind("scaled_gemm", "float8_e4m3fn", "row"),
    Kind("linear", "bfloat16", activation="silu"),
    Kind("linear", "float32"),
    Kind("grouped_gemm", "float8_e4m3fn", "block"),
    Kind("scaled_gemm", "float8_e4m3fn", "block"),
    Kind("linear", "bfloat16"),
    Kind("scaled_gemm", "float8_e4m3fn", "row", fast_accumulate=True),
    Kind("scaled_gemm", "int8", "row"),
    *(Kind("linear", "bfloat16", weights=format) for format in ("int4", "float12", "int4", "mxfp4", "int8")),
)
MODELS = {"dense": CONSTANTS, "grouped": GROUPED_CONSTANTS, "packed": PACKED_CONSTANTS}  # each is fitted apart


class Case(NamedTuple):
    """With groups, `m` is their mean size."""

    kind: Kind
    groups: int
    m: int
    n: int
    k: int
    is_uneven: bool = False  # whether a few groups take most of the rows

    @property
    def is_grouped(self) -> bool:
        return self.kind.op == "grouped_gemm"


class Timing(NamedTuple):
    artifact: str  # its id
    cluster: tuple[int, int, int]
    microseconds: float


class Sample(NamedTuple):
    case: Case
    timings: list[Timing]


class Measurements(msgspec.Struct):
    """The file that `measure` writes. It holds the artifacts' records, so `solve` needs no bundle."""

    device: Device
    artifacts: dict[str, cubinet.Artifact] = {}
    samples: list[Sample] = []

    def add(self, case: Case, plans: Sequence[cubinet.Plan], times: Sequence[float]) -> None:
        timings = []
        for plan, microseconds in zip(plans, times, strict=True):
            self.artifacts[plan.artifact.id] = plan.artifact
            cluster = plan.schedule.cluster_m, plan.schedule.cluster_n, plan.schedule.split
            timings.append(Timing(plan.artifact.id, cluster, microseconds))
        self.samples.append(Sample(case, timings))


def cases(seed: int, models: Collection[str] = MODELS) -> Iterator[Case]:
    """Without end, each kind in turn."""
    generator = random.Random(seed)
    for kind in itertools.cycle(kind for kind in KINDS if kind.model in models):
        while not _is_affordable(case := _draw(generator, kind)):
            pass
        yield case


def _draw(generator: random.Random, kind: Kind) -> Case:
    def between(low: int, high: int, step: int = 1) -> int:
        return step * max(1, round(math.exp(generator.uniform(math.log(low), math.log(high))) / step))

    is_grouped = kind.op == "grouped_gemm"
    m = between(1, 2048) if is_grouped else between(8, 2048 if kind.weights else 16384)
    # Only values that selection does not round up, so that the model is fitted on what it will be asked.
    step = 64 if m > 1024 else 16 if m > 8 else 1
    m = -(-m // step) * step
    n, k = between(256, 32768, 64), between(256, 16384, 128)
    if is_grouped:
        return Case(kind, between(4, 256), m, n, k, is_uneven=generator.random() < 0.5)
    return Case(kind, 1, m, n, k)


def _is_affordable(case: Case) -> bool:
    weights = case.groups * case.n * case.k
    work = case.m * weights * (_FLOAT32_WORK if case.kind.dtype == "float32" else 1)
    return weights <= _MOST_WEIGHTS and work <= _MOST_WORK


class Call:
    """A case's tensors, on the torch device `place`. A and B are contiguous along K, as a layer's are."""

    def __init__(self, case: Case, place: str) -> None:
        self.case, self._place = case, place
        kind, groups, m, n, k, _ = case
        rows = groups * m
        self._a = self._random(rows, k)
        self.weights = [self._random(groups, n, k) if case.is_grouped else self._random(n, k)]
        if kind.weights:
            self.weights = [packed(Form(packing_named(kind.weights, "usual"), (n, k), gated=False), place)]

        scales = {}
        if kind.scaling == "row":
            scales = {"scale_a": self._ones(rows, 1), "scale_b": self._ones(1, n)}
        elif kind.scaling == "block":
            blocks = *self.weights[0].shape[:-2], -(-k // 128), -(-n // 128)
            scales = {"scale_a": self._ones(rows, -(-k // 128)), "scale_b": self._ones(*blocks)}
        out = torch.empty(rows, n, dtype=torch.bfloat16 if scales else self._a.dtype, device=place)

        self.options: dict[str, object] = {"out": out, **scales}
        if case.is_grouped:
            self.options["offsets"] = self._offsets()
        elif kind.op == "scaled_gemm":
            self.options["fast_accumulate"] = kind.fast_accumulate
        else:
            self.options["activation"] = kind.activation

    def _random(self, *shape: int) -> torch.Tensor:
        """Zeros would draw less power, and so run at higher clocks."""
        values = torch.randn(shape, dtype=torch.bfloat16, device=self._place)
        return values.mul_(16).to(getattr(torch, self.case.kind.dtype))

    def _ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, device=self._place)

    def _offsets(self) -> torch.Tensor:
        """Each row picks its group at random."""
        groups, rows = range(self.case.groups), self.case.groups * self.case.m
        generator = random.Random(rows)
        popularity = [generator.expovariate(1) if self.case.is_uneven else 1 for _ in groups]
        sizes = numpy.bincount(generator.choices(groups, popularity, k=rows), minlength=len(groups))
        return torch.tensor(sizes.cumsum(), dtype=torch.int32, device=self._place)

    def operands(self, launch: int) -> tuple[torch.Tensor, torch.Tensor]:
        weight = self.weights[launch % len(self.weights)]
        return self._a, weight if self.case.kind.op == "linear" else weight.mT

    def plans(self, kernels: cubinet.Kernels, device: Device) -> list[cubinet.Plan]:
        """All but those that copy an operand first, whose time is not the model's alone."""
        plans = kernels.plans(self.case.kind.op, *self.operands(0), arch=device, **self.options)
        return [plan for plan in plans if not plan.repacks]

    def times(self, plans: Sequence[cubinet.Plan]) -> list[float]:
        """Each launch finds its weights cold."""
        launches = launches_for(plans[0].estimate)
        first = self.weights[0]
        self.weights = [first, *(copy.deepcopy(first) for _ in range(copies_for(first.nbytes, launches) - 1))]
        contenders = [lambda launch, plan=plan: plan(*self.operands(launch), **self.options) for plan in plans]
        return time_interleaved(contenders, launches, _ROUNDS)


@torch.no_grad()
def measure(kernels: cubinet.Kernels, seconds: float, seed: int, models: Collection[str]) -> Measurements:
    """Stops after the shape during which the time runs out. Skips the kinds that the bundles do not serve."""
    measurements = Measurements(kernels.device())
    deadline = time.monotonic() + seconds
    for case in cases(seed, models):
        call = Call(case, "cuda")
        if plans := call.plans(kernels, measurements.device):
            measurements.add(case, plans, call.times(plans))
        if time.monotonic() >= deadline:
            break
    return measurements


def estimates(measurements: Measurements, samples: Sequence[Sample], constants: Constants) -> list[list[float]]:
    """For each timing of each sample."""
    profiles = {
        id: Profile(measurements.artifacts[id], measurements.device, constants, k_major=(True, True))
        for id in {timing.artifact for sample in samples for timing in sample.timings}
    }
    return [
        [profiles[timing.artifact].cost(case.groups, case.m, case.n, case.k, timing.cluster) for timing in timings]
        for case, timings in samples
    ]


def _best(sample: Sample) -> float:
    return min(timing.microseconds for timing in sample.timings)


def _relevant(samples: Sequence[Sample]) -> list[Sample]:
    kept = []
    for sample in samples:
        limit = _RELEVANT * _best(sample)
        kept.append(Sample(sample.case, [timing for timing in sample.timings if timing.microseconds <= limit]))
    return kept


def _log_errors(measurements: Measurements, samples: Sequence[Sample], constants: Constants) -> numpy.ndarray:
    estimated = numpy.concatenate(estimates(measurements, samples, constants))
    measured = [timing.microseconds for sample in samples for timing in sample.timings]
    return numpy.log(estimated / measured)


def fit(measurements: Measurements, samples: Sequence[Sample], start: Constants) -> Constants:
    """The constants that make the squared errors of log time least."""
    samples = _relevant(samples)
    # The constants span twelve orders of magnitude, so the solver sees each as a multiple of its dense value.
    units = numpy.array(CONSTANTS)
    first = numpy.array(start) / units
    lowest = numpy.array([1 if name == "blend" else 0 for name in Constants._fields]) / units
    highest = numpy.array([1 if name in _AT_MOST_ONE else math.inf for name in Constants._fields]) / units

    def constants_at(point: numpy.ndarray) -> Constants:
        return Constants(*(point * units).tolist())

    def residuals(point: numpy.ndarray) -> numpy.ndarray:
        return numpy.concatenate([_log_errors(measurements, samples, constants_at(point)), _PULL * (point - first)])

    return constants_at(least_squares(residuals, first, bounds=(lowest, highest), ftol=1e-4).x)


class Quality(NamedTuple):
    """Each is a share, so that 0 is perfect."""

    error: float  # of the estimates for the relevant plans, as a root mean square
    mean_loss: float  # how much longer the model's choice takes than the best plan, as a geometric mean
    worst_loss: float


def quality(measurements: Measurements, samples: Sequence[Sample], constants: Constants) -> Quality:
    slowdowns = []
    for sample, estimated in zip(samples, estimates(measurements, samples, constants), strict=True):
        chosen = sample.timings[estimated.index(min(estimated))]
        slowdowns.append(chosen.microseconds / _best(sample))
    errors = _log_errors(measurements, _relevant(samples), constants)
    error = math.expm1(math.sqrt(numpy.mean(errors**2)))
    return Quality(error, statistics.geometric_mean(slowdowns) - 1, max(slowdowns) - 1)


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Into those to fit and those to hold out: at random, since the kinds come in turn, but the same each time."""
    shuffled = random.Random(0).sample(samples, len(samples))
    count = len(samples) // _HELD_OUT
    return shuffled[count:], shuffled[:count]


def solve(measurements: Measurements) -> None:
    for title, shipped in MODELS.items():
        samples = [sample for sample in measurements.samples if sample.case.kind.model == title]
        if len(samples) < _HELD_OUT:
            print(f"{title}: {len(samples)} shapes are too few to hold any out; measure for longer\n")
            continue
        training, held_out = split(samples)
        fitted = fit(measurements, training, shipped)

        plans = sum(len(sample.timings) for sample in samples)
        print(f"{title}, {measurements.device.name}: {len(samples)} shapes, {len(held_out)} held out, {plans} plans")
        print(f"\n{'constant':20}{'shipped':>10}{'fitted':>10}")
        for name, before, after in zip(Constants._fields, shipped, fitted, strict=True):
            print(f"{name:20}{before:10.3g}{after:10.3g}")
        print(f"\n{'shapes':10}{'constants':10}{'error':>10}{'choice over the best':>22}{'at worst':>10}")
        for part, some in (("fitted", training), ("held out", held_out)):
            for source, constants in (("shipped", shipped), ("fitted", fitted)):
                error, mean_loss, worst_loss = quality(measurements, some, constants)
                print(f"{part:10}{source:10}{error:10.1%}{mean_loss:22.1%}{worst_loss:10.1%}")
        print()


def main(arguments: Sequence[str] | None = None) -> None:
    default_file = Path("build/benchmarks/fit.json")
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fit", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    measuring = steps.add_parser("measure", help="time random shapes on this GPU")
    measuring.add_argument("bundles", nargs="*", default=["artifacts", "build/test-bundle"])
    measuring.add_argument("-o", "--output", type=Path, default=default_file)
    measuring.add_argument("--seconds", type=float, default=600, help="the time budget; default: %(default)s")
    measuring.add_argument("--seed", type=int, default=0)
    measuring.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    solving = steps.add_parser("solve", help="fit the constants to those times")
    solving.add_argument("file", nargs="?", type=Path, default=default_file)
    options = parser.parse_args(arguments)

    if options.step == "measure":
        options.output.parent.mkdir(parents=True, exist_ok=True)
        measurements = measure(cubinet.load(*options.bundles), options.seconds, options.seed, options.models)
        options.output.write_bytes(msgspec.json.encode(measurements))
        print(f"{options.output}: {len(measurements.samples)} shapes")
    else:
        solve(msgspec.json.decode(options.file.read_bytes(), type=Measurements))


if __name__ == "__main__":
    main()
