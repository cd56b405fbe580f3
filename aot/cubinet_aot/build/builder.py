"""A build: plan it, compile what the cache lacks, then publish the bundle."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import NamedTuple

from cubinet.format.bundle import listed
from cubinet.format.schema import META_FILE, Artifact
from cubinet_aot.build import pool, store
from cubinet_aot.build.job import Job
from cubinet_aot.build.plan import Shard, plan
from cubinet_aot.errors import BuildError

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
    scheduler: str | None = None,
    shard: Shard | None = None,
    only: Sequence[str] = (),
    prune: bool = False,
    cuda: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = lambda done, total, name: None,
) -> Report:
    """Build `manifests` into the bundle `output`. On any failure the bundle that was there stays as it is.

    With `scheduler`, a Dask cluster compiles in place of local `workers`. A `shard` only fills the cache.
    """
    planned = plan(manifests, only=only, prune=prune, cuda=cuda)
    jobs = shard.of(planned.jobs) if shard else planned.jobs
    artifacts: list[Artifact] = []

    def add(job: Job, files: dict[str, bytes]) -> None:
        if not shard:
            store.write_artifact(output, job.id, files)
            artifacts.append(listed(files[META_FILE], planned.names[job.id]))

    with store.locked(cache, exclusive=False), nullcontext() if shard else store.locked(output, exclusive=False):
        missing, failures = [], []
        for job in jobs:
            if files := store.cached_artifact(cache, job.id):
                add(job, files)
            else:
                missing.append(job)
        if scheduler and missing:
            from cubinet_aot.build import cluster

            outcomes = cluster.run_jobs(missing, scheduler, timeout)
        else:
            outcomes = pool.run_jobs(missing, workers or len(os.sched_getaffinity(0)), timeout)
        with closing(outcomes):
            for done, (job, outcome) in enumerate(outcomes, 1):
                if outcome.error is None:
                    store.cache_artifact(cache, job.id, outcome.files)
                    add(job, outcome.files)
                else:
                    failures.append(f"{planned.names[job.id]}: {outcome.error}")
                progress(done, len(missing), planned.names[job.id] + (" FAILED" if outcome.error else ""))
        if failures:
            summary = (
                f"{len(failures)} of {len(jobs)} variants failed; the rest are cached, and the bundle is unchanged"
            )
            raise BuildError("\n".join([summary, *sorted(failures)[:_FAILURES_SHOWN]]))
        if not shard:
            store.write_index(output, artifacts, planned.tuning)
    return Report(len(jobs), len(missing), len(jobs) - len(missing), planned.dropped, planned.pruned, planned.stale)
