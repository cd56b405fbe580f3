"""Finds the fastest artifact and schedule for each call of a workload. Needs a GPU and torch, but no compiler."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cubinet import Kernels, Plan
from cubinet.format.view import View
from cubinet_aot.errors import BuildError
from cubinet_aot.manifest import tuning_files
from cubinet_aot.manifest.custom import CustomCase
from cubinet_aot.manifest.tuning_files import Measured, Table
from cubinet_aot.manifest.workload import Case
from cubinet_aot.progress import Progress
from cubinet_aot.tune import samples
from cubinet_aot.tune.timing import launches_for, time_interleaved
from cubinet_aot.verify.reference import mismatch, reference

_CANDIDATES, _FINALISTS = 16, 4
_WORTH_TIMING = 1.35  # times the best estimate
_CHECKED_ROWS = 16


def _label(plan: Plan) -> str:
    assert plan.artifact
    return plan.artifact.name.rpartition("/")[2]


def _measure(kernels: Kernels, case: Case) -> Measured:
    trial = samples.Trial(case)
    args, kwargs = trial.arguments(0), dict[str, Any](trial.options, out=trial.out)
    kernels.plan(case.op, *args, **kwargs)  # explains a miss
    plans = [plan for plan in kernels.plans(case.op, *args, **kwargs) if not plan.repacks]
    plans = [plan for plan in plans if plan.estimate <= _WORTH_TIMING * plans[0].estimate][:_CANDIDATES]

    rows = torch.linspace(0, case.m - 1, min(case.m, _CHECKED_ROWS), device="cuda").long()
    expected = reference(case.op, *trial.rows(rows), **trial.options)
    for plan in plans:
        trial.out.fill_(math.nan)
        assert plan.artifact
        if fault := mismatch(plan(*args, **kwargs)[rows], expected, plan.artifact, case.shape[1]):
            raise BuildError(f"{plan.artifact.name} is wrong for {case.problem()}: {fault}")

    def times(plans: Sequence[Plan], others: list[samples.Contender], rounds: int) -> list[float]:
        return time_interleaved([*map(trial.contender, plans), *others], trial.launches, rounds)

    ranked = sorted(zip(times(plans, [], 2), range(len(plans)), strict=True))
    plans, peers = [plans[i] for _, i in ranked[:_FINALISTS]], trial.peers()
    final = times(plans, peers, 5)
    best = min(range(len(plans)), key=final.__getitem__)
    theirs = min(final[len(plans) :], default=math.nan)
    return Measured(case.m, _label(plans[best]), plans[best].schedule[:3], final[best], theirs)  # type: ignore[index]


def _sample(view: View) -> torch.Tensor:
    dtype = getattr(torch, view.dtype)
    count = (view.span // dtype.itemsize,)
    # Integers may be indices, and zero is the one that is always in range.
    memory = (
        samples.random(count, view.dtype) if dtype.is_floating_point else torch.zeros(count, dtype=dtype, device="cuda")
    )
    return memory.as_strided(view.shape, view.strides)


def _measure_custom(kernels: Kernels, case: CustomCase) -> Measured:
    """A user's kernel has no reference, so its variants must agree with each other."""
    parameters = case.signature.parameters
    start = [_sample(each) if isinstance(each, View) else each for each in case.arguments()]
    kernels.plan("run", case.name, *start)  # explains a miss
    plans, runs = kernels.plans("run", case.name, *start), []
    for plan in plans:
        runs.append(
            [each.clone() if parameter.written else each for each, parameter in zip(start, parameters, strict=True)]
        )
        plan(case.name, *runs[-1])
        try:
            torch.testing.assert_close(runs[-1], runs[0], rtol=1e-2, atol=1e-2, equal_nan=True)
        except AssertionError as error:
            raise BuildError(
                f"{_label(plan)} and {_label(plans[0])} differ for this {case.problem()}: {error}"
            ) from error
    contenders = [lambda _, plan=plan: plan(case.name, *runs[0]) for plan in plans]
    time, best = min(zip(time_interleaved(contenders, launches_for(20), 7), range(len(plans)), strict=True))
    return Measured(case.m, _label(plans[best]), (1, 1, 1), time, math.nan)


@torch.inference_mode()
def tune(
    kernels: Kernels, cases: Sequence[Case | CustomCase], folder: Path, again: bool, progress: Progress
) -> tuple[Path, int]:
    """Saves after each case, and skips those already done, so it can be stopped and resumed."""
    gpu = kernels.device().name
    path = tuning_files.path_for(gpu, folder)
    table = tuning_files.read(path) if path.exists() else Table(tuning_files.FORMAT_VERSION, gpu)
    labels = {artifact.name.rpartition("/")[2] for artifact in kernels.find()}
    done = {(key, row.m) for key, rows in table.problems.items() for row in rows if row.variant in labels}
    wanted = {(case.problem().tuning_key, case.m): case for case in cases}
    pending = {place: case for place, case in wanted.items() if again or place not in done}
    for count, ((key, m), case) in enumerate(pending.items(), 1):
        measured = _measure_custom(kernels, case) if isinstance(case, CustomCase) else _measure(kernels, case)
        table.problems[key] = [*(row for row in table.problems.get(key, []) if row.m != m), measured]
        tuning_files.write(path, table)
        progress(count, len(pending), f"{key}, M = {m}: {measured.microseconds:.1f} µs")
    return path, len(pending)
