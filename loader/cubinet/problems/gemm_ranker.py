"""Ranks a GEMM's artifacts and schedules."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cubinet.device import Device
from cubinet.dtypes import ITEMSIZE
from cubinet.problems.base import Choice
from cubinet.schema import Artifact, Schedule, Tuned

if TYPE_CHECKING:
    from cubinet.problems.gemm import GemmProblem, Mode


class GemmRanker:
    def __init__(self, artifacts: Sequence[Artifact], device: Device, mode: "Mode", *, batch_invariant: bool) -> None:
        self.artifacts, self.device, self.mode, self.invariant = artifacts, device, mode, batch_invariant

    def tuned(self, problem: "GemmProblem", tables: Mapping[str, list[Tuned]]) -> Choice | None:
        return None

    def best(self, problem: "GemmProblem") -> Choice | None:
        return min(self.choices(problem), key=lambda c: c.cost, default=None)

    def choices(self, problem: "GemmProblem") -> list[Choice]:
        found, device = [], self.device
        m, n, k, batches = problem.m, problem.n, problem.k, problem.batches
        size = ITEMSIZE[problem.a.dtype]
        if self.mode.grouped:
            batches = min(m, problem.b.shape[0])
            m = -(-m // batches)
        for artifact in self.artifacts:
            d = artifact.design
            tm, tn, tk = d.tile
            mt, nt, kt = -(-m // tm), -(-n // tn), -(-k // tk)
            for cm, cn in ((1, 1), (2, 1), (1, 2)):
                if cm > min(d.cluster[0], mt) or cn > min(d.cluster[1], nt):
                    continue
                for split in (1, 2, 3, 4, 6, 8):
                    blocks = cm * cn * split
                    tiles = batches * -(-mt // cm) * -(-nt // cn)
                    if split > min(d.cluster[2], kt) or blocks > 8:
                        break
                    if split > 1 and (tiles * blocks > 2.1 * device.multiprocessors or self.invariant):
                        break
                    slots = (device.multiprocessors if blocks <= 2 else device.multiprocessors * 10 // 11) // blocks
                    waves = -(-tiles // slots)
                    step = max(tm * tn * tk * size / 2 / device.rate, (tm / cn + tn / cm) * tk * size / 45e3)
                    step *= (1.7 if artifact.operands["a"].alignment == 16 else 6) if artifact.family == "warp" else 1
                    cost = max(waves * (-(-kt // split) * step + 0.5), (m + n) * k * size / device.bandwidth)
                    cost += (split > 1) + 0.01 * waves * kt * step / split
                    cost *= 1 + 0.01 * self.mode.epilogues.index(
                        artifact.epilogue.name if artifact.epilogue else "none"
                    )
                    cost *= (
                        2
                        if self.mode.accumulator not in (None, artifact.accumulator)
                        or self.mode.precision != artifact.precision
                        else 1
                    )
                    band = max(1, 2048 // ((tn * cn) if d.swap else (tm * cm)))
                    clusters = (
                        slots * (1 + (artifact.resources.shared_memory < 113 * 1024))
                        if self.mode.grouped
                        else -(-tiles // waves)
                    )
                    found.append(
                        Choice(cost, artifact, Schedule(cm, cn, split, clusters, band, int(mt <= cm), 0), problem)
                    )
        return found
