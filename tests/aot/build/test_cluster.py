"""Builds on a real Dask scheduler and workers, all on 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import LocalCluster

from cubinet_aot.build import cluster, pool
from tests.support import DATA, FAKE_WORKER, ROOT, Project, files_of, gemm_entry, run_python, write

# Even with no dashboard, Dask serves its health over HTTP, and by default on every interface.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
WORKER = """
import asyncio, distributed
from cubinet_aot.build import pool

async def main():
    async with distributed.Worker({address!r}, nthreads=1, memory_limit=0, **{options!r}) as worker:
        print(worker.address, flush=True)
        await worker.finished()

pool.WORKER = {compiler!r}
asyncio.run(main())
"""
THREE = gemm_entry(name="three", dtype=["float32", "float16", "int8"])


@pytest.fixture
def scheduler():
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=LOOPBACK) as local,
    ):
        yield local


@pytest.fixture
def start_worker(scheduler, tmp_path_factory):
    """Starts a worker in a folder of its own, and returns its process once it has joined."""
    processes = []

    def start(compiler=FAKE_WORKER, **environment):
        code = WORKER.format(address=scheduler.scheduler_address, options=LOOPBACK, compiler=compiler)
        folder = tmp_path_factory.mktemp("worker")
        environment = os.environ | {"TMPDIR": str(folder)} | environment
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        )
        processes.append(process)
        process.address = process.stdout.readline().strip()
        assert process.address.startswith("tcp://127.0.0.1:")
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def background():
    threads = ThreadPoolExecutor(1)
    yield threads.submit
    threads.shutdown(wait=False)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stuck(marker):
    """A compiler that takes a job, says so, and never answers."""
    code = "import sys; input(); open(sys.argv[1], 'w'); sys.stdin.read()"
    return [sys.executable, "-c", code, str(marker)]


def test_a_cluster_that_loses_a_worker_builds_the_local_bundle(
    scheduler, start_worker, background, tmp_path, monkeypatch
):
    local, remote = Project(tmp_path / "local"), Project(tmp_path / "remote")
    add = (ROOT / "examples/add.toml").read_text().replace("[128, 256, 512]", "128")
    local.write(add, gemm_entry(dtype="float16", epilogue=["none", "mine.py:scaled_relu"]))
    for path in (DATA / "mine.py", ROOT / "examples/add.py"):
        shutil.copy(path, local.folder)
    shutil.copytree(local.folder, remote.folder)
    local.build("-j", 1)

    def without_sources(*arguments, run_jobs=cluster.run_jobs):
        for path in [*remote.folder.glob("*.py"), *local.folder.glob("*.py")]:
            path.unlink()
        return run_jobs(*arguments)

    monkeypatch.setattr(cluster, "run_jobs", without_sources)
    victim, _ = start_worker(stuck(tmp_path / "taken")), start_worker(pool.WORKER)
    building = background(remote.build, "--scheduler", scheduler.scheduler_address)
    wait_until(lambda: (tmp_path / "taken").exists() or building.done())
    victim.kill()
    assert building.result(300)["compiled"] == 3 and (tmp_path / "taken").exists()
    assert files_of(remote.bundle) == files_of(local.bundle)


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_worker_with_another_toolchain_is_refused(project, scheduler, start_worker, background, joins_late):
    linker = write(project.folder / "cc", "#!/bin/sh", "echo another linker")
    linker.chmod(0o755)
    worker = None if joins_late else start_worker(CC=str(linker))
    building = background(project.write(THREE).attempt, "--scheduler", scheduler.scheduler_address)
    if joins_late:
        wait_until(lambda: scheduler.scheduler.tasks)
        worker = start_worker(CC=str(linker))
    result = building.result(120)
    assert result.status == 1 and f"the worker {worker.address} is refused" in result.err
    assert result.err.count("fingerprint=") == 2
    assert not files_of(project.cache) and not files_of(project.bundle)


def test_a_crash_costs_only_its_variant_and_names_the_worker(project, scheduler, start_worker):
    worker = start_worker(FAULT="crash float16")
    for to_compile in (3, 1):
        result = project.write(THREE).attempt("--scheduler", scheduler.scheduler_address)
        assert result.status == 1 and "1 of 3 variants failed" in result.err and f"[1/{to_compile}]" in result.err
        assert f"on {worker.address}: the compiler crashed: Killed" in result.err
    assert project.build()["cached"] == 2


def test_a_job_that_kills_its_workers_is_given_up(project, scheduler, start_worker):
    scheduler.scheduler.allowed_failures = 0
    worker = start_worker([sys.executable, "-c", "import os; os.kill(os.getppid(), 9)"])
    result = project.write(gemm_entry()).attempt("--scheduler", scheduler.scheduler_address)
    assert result.status == 1 and f"each worker that took it died, the last being {worker.address}" in result.err


def test_a_cluster_without_workers_is_not_waited_for_forever(project, scheduler):
    result = project.write(THREE).attempt("--scheduler", scheduler.scheduler_address, "--timeout", 0.5)
    assert result.status == 1 and "the cluster has no workers" in result.err


def test_a_lost_scheduler_is_named(project, scheduler, background):
    address = scheduler.scheduler_address
    building = background(project.write(THREE).attempt, "--scheduler", address)
    wait_until(lambda: scheduler.scheduler.tasks)
    scheduler.close()
    result = building.result(120)
    assert result.status == 1 and f"lost the cluster at {address}" in result.err


def test_a_scheduler_is_needed_only_to_compile(project):
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        result = project.write(gemm_entry()).attempt("--scheduler", address)
        assert result.status == 1 and f"cannot reach a Dask scheduler at '{address}'" in result.err
        project.build()
        assert project.build("--scheduler", address)["cached"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--scheduler", ""], "needs an address"), (["--scheduler", "x", "-j", 2], "-j counts local")],
)
def test_bad_usage_is_refused_before_connecting(project, options, cause, monkeypatch):
    monkeypatch.setattr(cluster, "run_jobs", lambda *_: pytest.fail("connected"))
    result = project.write(gemm_entry()).attempt(*options)
    assert result.status == 2 and cause in result.err


def test_without_dask_the_extra_is_named(project):
    code = "import sys; sys.modules['distributed'] = None; sys.stderr = sys.stdout; sys.exit = print\n"
    code += "from cubinet_aot.cli import commands; commands.run()"
    arguments = project.write(gemm_entry()).arguments("--scheduler", "unused")
    assert "install cubinet[cluster]" in run_python(code, *arguments)
