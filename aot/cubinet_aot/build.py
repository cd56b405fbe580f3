"""A build: plan it, compile what the cache lacks, then publish the bundle."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cubinet.schema import META_FILE, Artifact
from cubinet_aot import identity, manifest, pool, store, toolchain, tuning_files, workload
from cubinet_aot.builtin_epilogues import is_users
from cubinet_aot.errors import BuildError, ManifestError
from cubinet_aot.families import FAMILIES
from cubinet_aot.job import Job

DEFAULT_CACHE = Path(".cache/cubinet")
DEFAULT_TIMEOUT = 300.0
_FAILURES_SHOWN = 10
Progress = Callable[[int, int, str], None]


class Report(NamedTuple):
    """`dropped` counts the combinations in the manifests that no family supports."""

    variants: int
    compiled: int
    cached: int
    dropped: int
    pruned: int
    stale: list[str]  # tuning entries that match no variant


def build(
    manifests: Sequence[Path],
    output: Path,
    *,
    cache: Path = DEFAULT_CACHE,
    workers: int | None = None,
    only: Sequence[str] = (),
    prune: bool = False,
    cuda: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = lambda done, total, name: None,
) -> Report:
    """Build `manifests` into the bundle `output`. On any failure the bundle that was there stays as it is."""
    expansion = manifest.expand(manifests)
    tables = tuning_files.beside(manifests)
    keys = {case.problem().tuning_key for case in workload.cases(manifests)}
    labels = {identity.label(variant) for variant, _ in expansion.variants.values()}
    wanted = []
    for variant, entries in expansion.variants.values():
        label = identity.label(variant)
        names = [*entries, label, *(f"{entry}/{label}" for entry in entries)]
        if not only or any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in only):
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
        jobs.append(
            Job(
                id,
                label,
                kernel,
                variant,
                tools,
                may_spill=bool(sources) or is_users(variant.epilogue),
                sources=sources,
            )
        )
        names_by_id[id] = name

    artifacts: list[Artifact] = []

    def add(job: Job, files: dict[str, bytes]) -> None:
        store.write_artifact(output, job.id, files)
        artifacts.append(store.listed(files[META_FILE], names_by_id[job.id]))

    with store.locked(cache, exclusive=False), store.locked(output, exclusive=False):
        missing, failures = [], []
        for job in jobs:
            if files := store.cached_artifact(cache, job.id):
                add(job, files)
            else:
                missing.append(job)
        with closing(pool.run_jobs(missing, workers or len(os.sched_getaffinity(0)), timeout)) as outcomes:
            for done, (job, outcome) in enumerate(outcomes, 1):
                if outcome.error is None:
                    store.cache_artifact(cache, job.id, outcome.files)
                    add(job, outcome.files)
                else:
                    failures.append(f"{names_by_id[job.id]}: {outcome.error}")
                progress(done, len(missing), names_by_id[job.id] + (" FAILED" if outcome.error else ""))
        if failures:
            summary = (
                f"{len(failures)} of {len(jobs)} variants failed; the rest are cached, and the bundle is unchanged"
            )
            raise BuildError("\n".join([summary, *sorted(failures)[:_FAILURES_SHOWN]]))
        store.write_index(output, artifacts, tuning_files.for_index(tables, {job.label: job.id for job in jobs}))
    counts = len(jobs), len(missing), len(jobs) - len(missing), expansion.dropped, asked_for - len(jobs)
    return Report(*counts, tuning_files.stale(tables, keys, labels))
