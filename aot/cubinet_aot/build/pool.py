"""Runs jobs on warm worker processes. A crash or a hang costs only the job that it happened in."""

import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

import msgspec

from cubinet_aot.build.job import Job, Outcome, Outcomes
from cubinet_aot.build.toolchain import DSL_VARIABLES

WORKER = [sys.executable, "-P", "-m", "cubinet_aot.build.worker"]
_LOG_SHOWN = 2000  # bytes, from its end
_JOBS_PER_PROCESS = 100  # the compiler's memory grows with each


def _environment() -> dict[str, str]:
    # The DSL's settings would change the code without changing its id.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(DSL_VARIABLES)}
    return inherited | {"PYTHONHASHSEED": "0", "NO_COLOR": "1", "OPENBLAS_NUM_THREADS": "1"}


class Worker:
    """One compile process at a time, started when a job needs it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._jobs = 0
        self._is_cancelled = False

    def run(self, job: Job, timeout: float) -> Outcome:
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(WORKER, stdin=pipe, stdout=pipe, stderr=self._log, env=_environment())
        if self._is_cancelled:  # while the process was starting
            self._process.kill()
        outcome = self._ask(self._process, job, timeout)
        self._jobs += 1
        # A user's code may have changed anything in the process, and no id would cover that for the next job.
        if job.user_code or self._jobs == _JOBS_PER_PROCESS:
            self.stop()
        return outcome

    def _ask(self, process: subprocess.Popen[bytes], job: Job, timeout: float) -> Outcome:
        assert process.stdin and process.stdout
        self._log.truncate(0)
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(job) + b"\n")
            process.stdin.flush()
        answer = select.poll()  # `select.select` fails past 1024 descriptors, which some hundred workers reach
        answer.register(process.stdout, select.POLLIN)
        if not answer.poll(timeout * 1000):
            failure = f"the compiler did not finish within {timeout:g} s"
        elif (line := process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=Outcome)
        else:
            status = process.wait()
            failure = f"the compiler crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
        self.stop()
        self._log.seek(0)
        return Outcome(error=f"{failure}\n{self._log.read()[-_LOG_SHOWN:].decode(errors='replace')}".strip())

    def cancel(self) -> None:
        """From another thread: ends this job and any later one."""
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError), self._process:
                pass  # leaving it closes its pipes, and waits for it
        self._process = None
        self._jobs = 0

    def close(self) -> None:
        self.stop()
        self._log.close()


def run_jobs(jobs: Sequence[Job], workers: int, timeout: float) -> Outcomes:
    """Yields outcomes as they come."""
    everyone = [Worker() for _ in range(min(workers, len(jobs)))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in everyone:
        idle.put(worker)

    def run(job: Job) -> tuple[Job, Outcome]:
        worker = idle.get()
        try:
            return job, worker.run(job, timeout)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(max(1, len(everyone)))
    try:
        for future in as_completed(threads.submit(run, job) for job in jobs):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in everyone:
            worker.cancel()
        threads.shutdown()
        for worker in everyone:
            worker.close()
