"""Runs jobs on a Dask cluster. Each of its threads drives one compile process, as in the local pool."""

import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from cubinet.format.schema import Toolchain
from cubinet_aot.build import pool, toolchain
from cubinet_aot.build.job import Job, Outcome, Outcomes
from cubinet_aot.errors import BuildError

try:
    import distributed
except ModuleNotFoundError as error:
    raise BuildError(f"--scheduler needs the package {error.name}; install cubinet[cluster]") from None

T = TypeVar("T")
_BATCH = 1000  # jobs in one message to the scheduler
_thread = threading.local()


def _require(wanted: Toolchain, dask_worker: distributed.Worker) -> None:
    """Runs on a worker. Its artifacts would be filed under ids that name the build's toolchain."""
    try:
        if (found := toolchain.detect()) != wanted:
            raise BuildError(f"it has {found}, and the build has {wanted}")
    except BuildError as error:
        raise BuildError(f"the worker {dask_worker.address} is refused: {error}") from None


def _compile(build: str, timeout: float, message: bytes) -> bytes:
    """Runs on a worker."""
    job = msgspec.json.decode(message, type=Job)
    host = distributed.get_worker()
    # A cluster outlives its builds, and its packages may have been upgraded since the last.
    if getattr(_thread, "build", None) != build:
        _require(job.toolchain, host)
        if hasattr(_thread, "worker"):
            _thread.worker.close()
        _thread.build = build
        _thread.worker = pool.Worker()
    outcome = _thread.worker.run(job, timeout)
    return msgspec.json.encode(Outcome(error=f"on {host.address}: {outcome.error}") if outcome.error else outcome)


def _while_staffed(client: distributed.Client, wait: Callable[..., T], timeout: float) -> T:
    """Dask itself would wait for a worker forever."""
    while True:
        with suppress(queue.Empty, TimeoutError):
            return wait(timeout=timeout)
        if not client.nthreads():
            raise BuildError(f"the cluster has no workers, and nothing came back from it for {timeout:g} s")


def _outcomes(client: distributed.Client, jobs: Sequence[Job], timeout: float) -> Outcomes:
    client.run(_require, jobs[0].toolchain)  # workers that join later are checked at their first job
    task = partial(_compile, secrets.token_hex(8), timeout)
    messages = [msgspec.json.encode(job) for job in jobs]
    # No other name may hold the futures, or the cluster would keep every result until the end.
    pending = dict(zip(client.map(task, messages, key="compile", pure=False, batch_size=_BATCH), jobs, strict=True))
    finished: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
    for future in pending:
        future.add_done_callback(finished.put)
    while pending:
        future = _while_staffed(client, finished.get, timeout)
        try:
            # A result that is lost with its worker is compiled again, so this may wait too.
            outcome = msgspec.json.decode(_while_staffed(client, future.result, timeout), type=Outcome)
        except distributed.KilledWorker as error:
            outcome = Outcome(error=f"each worker that took it died, the last being {error.last_worker.address}")
        # Once its future is dropped, the cluster forgets the result.
        yield pending.pop(future), outcome


def run_jobs(jobs: Sequence[Job], address: str, timeout: float) -> Outcomes:
    """Yields outcomes as they come. The scheduler gives a lost worker's jobs to the others."""
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    with client:
        try:
            yield from _outcomes(client, jobs, timeout)
        except (OSError, CancelledError) as error:
            raise BuildError(f"lost the cluster at {address}; what was compiled is cached: {error}") from error
        except ImportError as error:
            raise BuildError(f"each machine of the cluster needs cubinet[build,cluster]: {error}") from error
