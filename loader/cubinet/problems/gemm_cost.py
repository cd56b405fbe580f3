"""Estimates how long a GEMM takes on each artifact and schedule, from their metadata alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubinet.device import Device
from cubinet.dtypes import ITEMSIZE
from cubinet.problems.base import Choice
from cubinet.schema import Artifact, Schedule

if TYPE_CHECKING:
    from cubinet.problems.gemm import GemmProblem


def choices(
    problem: "GemmProblem", artifacts: Sequence[Artifact], device: Device, *, only_best: bool
) -> list[Choice]:
    found = []
    m, n, k, batches = problem.m, problem.n, problem.k, problem.batches
    size = ITEMSIZE[problem.a.dtype]
    for artifact in artifacts:
        d = artifact.design
        tm, tn, tk = d.tile
        mt, nt, kt = -(-m // tm), -(-n // tn), -(-k // tk)
        for cm, cn in ((1, 1), (2, 1), (1, 2)):
            if cm > min(d.cluster[0], mt) or cn > min(d.cluster[1], nt):
                continue
            for split in (1, 2, 3, 4, 6, 8):
                blocks = cm * cn * split
                tiles = batches * -(-mt // cm) * -(-nt // cn)
                if (
                    split > min(d.cluster[2], kt)
                    or blocks > 8
                    or (split > 1 and tiles * blocks > 2.1 * device.multiprocessors)
                ):
                    break
                slots = (
                    device.multiprocessors if blocks <= 2 else device.multiprocessors * 10 // 11
                ) // blocks
                waves = -(-tiles // slots)
                step = max(tm * tn * tk * size / 2 / device.rate, (tm / cn + tn / cm) * tk * size / 45e3)
                cost = (
                    max(waves * (-(-kt // split) * step + 0.5), (m + n) * k * size / device.bandwidth)
                    + (split > 1)
                    + 0.01 * waves * kt * step / split
                )
                band = max(1, 2048 // ((tn * cn) if d.swap else (tm * cm)))
                found.append(
                    Choice(
                        cost,
                        artifact,
                        Schedule(cm, cn, split, -(-tiles // waves), band, int(mt <= cm), 0),
                        problem,
                    )
                )
    return found
