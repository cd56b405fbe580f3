"""Enumerates the schedules of a GEMM's artifacts, and ranks them by table or by cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING

from cubinet.format.schema import Artifact, Schedule, Tuned
from cubinet.ops.gemm.cost import BAND_ROWS, CONSTANTS, GROUPED_CONSTANTS, Profile
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice, adds_alike

if TYPE_CHECKING:
    from cubinet.ops.gemm.problem import GemmProblem, Traits

_SPLITS = (2, 3, 4, 6, 8)
_MOST_BLOCKS = 8  # in a cluster
Cluster = tuple[int, int, int]
Size = tuple[int, int, int, int]  # batches, M, N, K


def _size(problem: "GemmProblem") -> Size:
    """M is rounded up to what the tiles make of it, so that neighbouring values share one decision."""
    batches, m, least_step = problem.batches, problem.m, 8
    if problem.traits.mode.grouped:
        # The sizes are on the device. The cost model allows for their spread around the mean.
        batches = min(m, problem.b.shape[0])
        m, least_step = -(-m // batches), 1
    step = 64 if m > 1024 else 16 if m > 8 else least_step
    return batches, -(-m // step) * step, problem.n, problem.k


class GemmRanker:
    def __init__(
        self, artifacts: Sequence[Artifact], device: Device, traits: "Traits", *, batch_invariant: bool
    ) -> None:
        mode, k_major = traits.mode, (traits.a.row > 0, traits.b.column > 0)
        constants = GROUPED_CONSTANTS if mode.grouped else CONSTANTS
        profiles = [Profile(artifact, device, constants, k_major=k_major) for artifact in artifacts]
        if batch_invariant and profiles:
            fastest = min(profiles, key=lambda each: each.step / (each.m * each.n * each.k)).artifact
            profiles = [each for each in profiles if adds_alike(each.artifact, fastest)]
        self._mode, self._may_reorder = mode, not batch_invariant
        self._profiles = {profile.artifact.id: profile for profile in profiles}
        # A precision that was asked for comes first, whatever it costs.
        asked = [each for each in profiles if each.artifact.accumulator == mode.accumulator] or profiles
        self._asked = {each.artifact.id for each in asked}
        self._rivals = self._undominated(asked)
        self._cheapest = lru_cache(maxsize=4096)(self._search)

    def _undominated(self, profiles: list[Profile]) -> list[Profile]:
        """Of those with the same tile and schedule, the one with the least to do."""
        best: dict[object, Profile] = {}
        for each in profiles:
            key = each.m, each.n, each.k, each.max_cluster, each.artifact.design.schedule
            if key not in best or (each.step, each.finish) < (best[key].step, best[key].finish):
                best[key] = each
        return [each for each in profiles if each in best.values()]

    def _clusters(self, profile: Profile, size: Size) -> Iterator[Cluster]:
        (batches, m, n, k), (most_m, most_n, most_k) = size, profile.max_cluster
        down, across = -(-profile.most_rows(m) // profile.m), -(-n // profile.n)
        for along_m, along_n in ((1, 1), (2, 1), (1, 2), (2, 2)):
            if along_m > min(most_m, down) or along_n > min(most_n, across):
                continue
            yield along_m, along_n, 1
            tiles = batches * -(-down // along_m) * -(-across // along_n)
            for split in _SPLITS if self._may_reorder else ():
                blocks = along_m * along_n * split
                if split > most_k or blocks > _MOST_BLOCKS or (split - 1) * profile.k >= k:
                    break
                if tiles <= profile.slots[blocks] * profile.occupancy:
                    yield along_m, along_n, split

    def _choice(self, problem: "GemmProblem", size: Size, profile: Profile, cluster: Cluster, cost: float) -> Choice:
        (batches, m, n, _), (along_m, along_n, split) = size, cluster
        height, width = profile.m * along_m, profile.n * along_n
        tiles, slots = batches * -(-m // height) * -(-n // width), profile.slots[along_m * along_n * split]
        # No more clusters than the waves need: the same time for less power, and for less contention.
        clusters = slots if self._mode.grouped else -(-tiles // -(-tiles // slots))
        band = max(1, BAND_ROWS // (width if profile.sweeps_m else height))
        reads_b_once = int(profile.most_rows(m) <= height)
        return Choice(cost, profile.artifact, Schedule(*cluster, clusters, band, reads_b_once), problem)

    def choices(self, problem: "GemmProblem") -> list[Choice]:
        size, found = _size(problem), []
        cheapest = self._cheapest(size)
        for id, profile in self._profiles.items():
            handicap = 1 if id in self._asked else 1000
            # One that the search leaves out is never first, even if a further stage makes it look a little cheaper.
            least = math.nextafter(cheapest[2], math.inf) if cheapest and profile not in self._rivals else 0
            for cluster in self._clusters(profile, size):
                cost = max(profile.cost(*size, cluster) * handicap, least)
                found.append(self._choice(problem, size, profile, cluster, cost))
        return found

    def _search(self, size: Size) -> tuple[Profile, Cluster, float] | None:
        best, least = None, float("inf")
        for floor, profile in sorted([(each.floor(*size), each) for each in self._rivals], key=itemgetter(0)):
            if floor > least:
                break
            for cluster in self._clusters(profile, size):
                if (cost := profile.cost(*size, cluster)) < least:
                    best, least = (profile, cluster, cost), cost
        return best

    def best(self, problem: "GemmProblem") -> Choice | None:
        found = self._cheapest(size := _size(problem))
        return found and self._choice(problem, size, *found)

    def tuned(self, problem: "GemmProblem", tables: Mapping[str, list[Tuned]]) -> Choice | None:
        """A measurement also holds for a smaller M that makes as many tiles."""
        row = next((row for row in tables.get(problem.tuning_key, ()) if row.m >= problem.m), None)
        if row is None or problem.batches != 1 or (profile := self._profiles.get(row.artifact)) is None:
            return None
        size = _size(problem)
        if -(-row.m // profile.m) != -(-problem.m // profile.m) or row.m > 2 * size[1]:
            return None
        if row.cluster not in self._clusters(profile, size):
            return None
        return self._choice(problem, size, profile, row.cluster, profile.cost(*size, row.cluster))._replace(tuned=True)
