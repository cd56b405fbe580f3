"""Whatever goes wrong in a build, the message names the cause and nothing is lost."""

import errno
import os
import signal
import subprocess
from pathlib import Path

import pytest

import cubinet
from cubinet_aot import pool, toolchain
from tests.support import DAMAGE, files_of, gemm_entry, start_command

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
        assert first.startswith("[1/3]") and "Traceback" not in process.stderr.read()
    assert process.returncode != 0 and is_whole(old, project)
    monkeypatch.delenv("FAULT")
    assert project.build()["cached"] == 1


def test_builders_can_share_a_cache_and_a_bundle_with_a_reader(project, old):
    builders = [start_command(*project.arguments("-j", 1), stdout=subprocess.DEVNULL) for _ in range(4)]
    is_running = True
    while is_running:
        is_running = any(builder.poll() is None for builder in builders)
        found = cubinet.load(project.bundle).find()
        assert len(found) in (1, 3)
        assert all((project.bundle / each.id / name).is_file() for each in found for name in each.digests)
    assert [builder.returncode for builder in builders] == [0] * 4 and len(found) == 3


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
