"""Finds the fastest artifact and schedule for each call of a workload. Needs a GPU and torch, but no compiler."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cubinet import Kernels, Plan
from cubinet_aot import samples, tuning_files
from cubinet_aot.build import Progress
from cubinet_aot.errors import BuildError
from cubinet_aot.reference import mismatch, reference
from cubinet_aot.timing import time_interleaved
from cubinet_aot.tuning_files import Measured, Table
from cubinet_aot.workload import Case

_CANDIDATES, _FINALISTS = 16, 4
_WORTH_TIMING = 1.35  # times the best estimate
_CHECKED_ROWS = 16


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
        if fault := mismatch(plan(*args, **kwargs)[rows], expected, plan.artifact):
            raise BuildError(f"{plan.artifact.name} is wrong for {case.problem()}: {fault}")

    def times(plans: Sequence[Plan], others: list[samples.Contender], rounds: int) -> list[float]:
        return time_interleaved([*map(trial.contender, plans), *others], trial.launches, rounds)

    ranked = sorted(zip(times(plans, [], 2), range(len(plans)), strict=True))
    plans, peers = [plans[i] for _, i in ranked[:_FINALISTS]], trial.peers()
    final = times(plans, peers, 5)
    best = min(range(len(plans)), key=final.__getitem__)
    artifact, schedule = plans[best].artifact, plans[best].schedule
    assert artifact and schedule
    label, theirs = artifact.name.rpartition("/")[2], min(final[len(plans) :], default=math.nan)
    return Measured(case.m, label, schedule[:3], final[best], theirs)


@torch.inference_mode()
def tune(kernels: Kernels, cases: Sequence[Case], folder: Path, again: bool, progress: Progress) -> tuple[Path, int]:
    """Saves after each case, and skips those already done, so it can be stopped and resumed."""
    gpu = kernels.device().name
    path = tuning_files.path_for(gpu, folder)
    table = tuning_files.read(path) if path.exists() else Table(tuning_files.FORMAT_VERSION, gpu)
    labels = {artifact.name.rpartition("/")[2] for artifact in kernels.find()}
    done = {(key, row.m) for key, rows in table.problems.items() for row in rows if row.variant in labels}
    wanted = {(case.problem().tuning_key, case.m): case for case in cases}
    pending = {place: case for place, case in wanted.items() if again or place not in done}
    for count, ((key, m), case) in enumerate(pending.items(), 1):
        measured = _measure(kernels, case)
        table.problems[key] = [*(row for row in table.problems.get(key, []) if row.m != m), measured]
        tuning_files.write(path, table)
        progress(count, len(pending), f"{key}, M = {m}: {measured.microseconds:.1f} µs")
    return path, len(pending)
