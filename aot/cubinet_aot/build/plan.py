"""What a build is to make: a job for each variant that is wanted. Nothing is compiled or written here."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cubinet.epilogue.built_in import is_users
from cubinet.format.schema import Tuned
from cubinet_aot.build import identity, toolchain
from cubinet_aot.build.job import Job
from cubinet_aot.errors import ManifestError
from cubinet_aot.families import FAMILIES
from cubinet_aot.manifest import expansion as manifest
from cubinet_aot.manifest import tuning_files, workload


class Plan(NamedTuple):
    jobs: list[Job]
    names: dict[str, str]  # in the bundle, by id
    tuning: dict[str, dict[str, list[Tuned]]]
    dropped: int
    pruned: int
    stale: list[str]


class Shard(NamedTuple):
    """One of `total` even shares of a plan. `number` counts from 1."""

    number: int
    total: int

    def of(self, jobs: Sequence[Job]) -> list[Job]:
        # Neighbours by label cost about the same, so dealing them out in turn evens the time too.
        return sorted(jobs, key=lambda job: (job.label, job.id))[self.number - 1 :: self.total]


def matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether `--only` keeps what has these names. A name such as "layers[0]" also matches itself."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def plan(manifests: Sequence[Path], *, only: Sequence[str] = (), prune: bool = False, cuda: int | None = None) -> Plan:
    expansion = manifest.expand(manifests)
    tables = tuning_files.beside(manifests)
    keys = {case.problem().tuning_key for case in workload.cases(manifests)}
    wanted, labels = [], set()
    for variant, entries in expansion.variants.values():
        labels.add(label := identity.label(variant))
        names = [*entries, label, *(f"{entry}/{label}" for entry in entries)]
        if not only or matches(names, only):
            wanted.append((f"{min(entries)}/{label}", label, variant))
    if not wanted:
        entry_names = sorted(set().union(*(entries for _, entries in expansion.variants.values())))
        raise ManifestError(f"--only {' '.join(only)} matches no variant; the entries are {', '.join(entry_names)}")
    asked_for = len(wanted)
    if prune:
        kept = tuning_files.survivors({label: variant for _, label, variant in wanted}, tables)
        wanted = [each for each in wanted if each[1] in kept]
    tools = toolchain.detect(cuda)
    jobs, names_by_id = [], {}
    for name, label, variant in wanted:
        id, kernel = identity.artifact_id(variant, tools), FAMILIES[variant.family].kernel
        sources = expansion.sources[variant.signature.source] if variant.signature else {}
        may_spill = bool(sources) or is_users(variant.epilogue)
        jobs.append(Job(id, label, kernel, variant, tools, may_spill, sources))
        names_by_id[id] = name
    tuning = tuning_files.for_index(tables, {job.label: job.id for job in jobs})
    stale = tuning_files.stale(tables, keys, labels)
    return Plan(jobs, names_by_id, tuning, expansion.dropped, asked_for - len(jobs), stale)
