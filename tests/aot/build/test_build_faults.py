"""Whatever goes wrong in a build, the message names the cause and nothing is lost."""

import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import cubinet
from cubinet_aot.build import pool, toolchain
from cubinet_aot.build.plan import plan
from tests.support import DAMAGE, FAKE_WORKER, Project, command, files_of, gemm_entry, start_command

THREE = gemm_entry(name="three", dtype=["float32", "float16", "int8"])


@pytest.fixture
def old(project):
    """The files of a bundle that the project's next build, of three other variants, is to replace."""
    project.write(gemm_entry()).build()
    project.write(THREE)
    return files_of(project.bundle)


def is_whole(old, project):
    return old.items() <= files_of(project.bundle).items()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fail", "ptxas said no"),
        ("crash", "the compiler crashed: Killed\nlast words"),
        ("exit", "the compiler crashed: exit status 3\nlast words"),
        ("hang", "the compiler did not finish within 4 s"),
    ],
)
def test_a_bad_compile_costs_only_its_variant(project, old, monkeypatch, fault, cause):
    monkeypatch.setenv("FAULT", f"{fault} float16")
    result = project.attempt("-j", 1, *["--timeout", 4] * (fault == "hang"))
    assert result.status == 1 and "1 of 3 variants failed" in result.err
    assert "\nthree/warp_f16_" in result.err and f"sm_90a: {cause}" in result.err
    assert is_whole(old, project)
    monkeypatch.delenv("FAULT")
    report = project.build()
    assert (report["compiled"], report["cached"]) == (1, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_keeps_its_work(project, old, monkeypatch, number):
    monkeypatch.setenv("FAULT", "hang float16")
    # A shell's background job inherits an ignored SIGINT, and would pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_command(*project.arguments("-j", 1), stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, previous)
        first = process.stderr.readline()
        process.send_signal(number)
        rest = process.stderr.read()
    assert first.startswith("[1/3]") and "Traceback" not in rest
    assert number == signal.SIGKILL or f"interrupted; what was compiled is kept in {project.cache}" in rest
    assert process.returncode != 0 and is_whole(old, project)
    monkeypatch.delenv("FAULT")
    assert project.build()["cached"] == 1


STOP_AT_A_RENAME = """
import os, signal, sys
from cubinet_aot.cli import commands as cli
from cubinet_aot.build import pool

def stop(event, _):
    global left
    if event == "os.rename" and (left := left - 1) == 0:
        signal.raise_signal(number)

number, left, pool.WORKER, sys.dont_write_bytecode = {number}, {step}, {worker!r}, True
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(stop)
cli.run()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("step", range(1, 9))  # four files of the cache, three of the artifact, then the index
def test_a_build_may_stop_at_any_write(project, old, number, step):
    project.write(gemm_entry(dtype="float16"))
    code = STOP_AT_A_RENAME.format(number=int(number), step=step, worker=FAKE_WORKER)
    done = subprocess.run([sys.executable, "-P", "-c", code, *project.arguments()], capture_output=True, text=True)
    assert done.returncode == (130 if number == signal.SIGINT else -number) and "Traceback" not in done.stderr
    assert is_whole(old, project)
    assert project.build()["cached"] == (step > 4)
    assert command("clean", project.bundle, "--cache", project.cache).status == 0
    unharmed = Project(project.folder / "unharmed").write(gemm_entry(dtype="float16"))
    unharmed.build()
    assert (files_of(project.bundle), files_of(project.cache)) == (files_of(unharmed.bundle), files_of(unharmed.cache))


def test_a_worker_cancelled_before_it_starts_does_not_compile(project):
    (job,) = plan([project.write(gemm_entry()).manifest]).jobs
    with closing(pool.Worker()) as worker:
        worker.cancel()
        assert "Killed" in worker.run(job, 60).error


def test_a_build_may_hold_more_than_1024_descriptors(project):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert project.write(gemm_entry()).build()["compiled"] == 1


def test_builders_can_share_a_cache_and_a_bundle_with_a_reader(project, old):
    builders = [start_command(*project.arguments("-j", 1), stdout=subprocess.DEVNULL) for _ in range(8)]
    is_running = True
    while is_running:
        is_running = any(builder.poll() is None for builder in builders)
        reader = cubinet.load(project.bundle)
        found = reader.find()
        assert len(found) in (1, 3)
        assert all(reader.catalog.checked_file(each, name) for each in found for name in each.digests)
    assert [builder.returncode for builder in builders] == [0] * 8 and len(found) == 3


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("folder", ["cache", "bundle"])
def test_a_disk_that_refuses_is_named(project, old, monkeypatch, folder, code):
    def write_half(path, data, honest=Path.write_bytes):
        if not path.is_relative_to(project.folder / folder):
            return honest(path, data)
        honest(path, data[: len(data) // 2])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    result = project.attempt()
    assert result.status == 1 and os.strerror(code) in result.err and str(project.folder / folder) in result.err
    assert files_of(project.bundle) == old


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("folder", "compiled"), [("cache", 1), ("bundle", 0)])
def test_each_damaged_file_is_repaired(project, folder, compiled, damage):
    project.write(gemm_entry()).build()
    whole, names = files_of(project.folder), files_of(project.folder / folder)
    assert len(names) == 4
    for name in names:
        DAMAGE[damage](project.folder / folder / name)
        assert project.build()["compiled"] == compiled
        assert files_of(project.folder) == whole


def test_workers_are_renewed_without_losing_a_job(project, monkeypatch):
    monkeypatch.setattr(pool, "_JOBS_PER_PROCESS", 2)
    assert project.write(THREE).build("-j", 1)["compiled"] == len(cubinet.load(project.bundle).find()) == 3


def test_without_a_c_compiler(project, monkeypatch):
    monkeypatch.setenv("CC", str(project.folder / "no-cc"))
    result = project.write(gemm_entry()).attempt()
    assert result.status == 1 and "needs a C compiler" in result.err and "no-cc" in result.err
    assert not project.bundle.exists()


def test_the_compiler_must_be_the_one_asked_for(project):
    in_use = toolchain.detect().cuda
    other = {12: 13, 13: 12}[in_use]
    result = project.write(gemm_entry()).attempt("--cuda", other)
    assert result.status == 1 and f"CUDA {other} was asked for" in result.err and f"with CUDA {in_use}" in result.err
    assert project.build("--cuda", in_use)["compiled"] == 1
