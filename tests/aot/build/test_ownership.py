"""The commands change only what is provably Cubinet's, and nothing that a running server needs."""

import fcntl
import gc
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import cubinet
from cubinet.format.bundle import Bundle, Catalog
from cubinet_aot import disk
from cubinet_aot.build import store
from tests.support import DAMAGE, DATA, command, files_of, gemm_entry, write

RUN = "20270104170930123456"
FOREIGN = ['{"pages": []}', '{"format": 1, "groups": []}', "[]", "", "{ // not JSON", "null"]


def clean(*arguments):
    result = command("clean", *arguments, "--json")
    assert result.status == 0, result.err
    return result.json


@pytest.mark.parametrize("text", FOREIGN)
def test_a_build_leaves_another_index_alone(project, text):
    write(project.bundle / "index.json", text)
    result = project.write(gemm_entry()).attempt()
    assert result.status == 2 and f"{project.bundle}/index.json is not a Cubinet bundle's index" in result.err
    assert files_of(project.bundle) == {"index.json": text.encode()} and not project.cache.exists()


def test_artifacts_beside_another_index_do_not_make_it_ours(project):
    project.write(gemm_entry()).build()
    write(project.bundle / "index.json", FOREIGN[0])
    assert project.attempt().status == 2 and (project.bundle / "index.json").read_text() == FOREIGN[0]


def test_an_index_that_appears_during_a_build_is_left_alone(project, monkeypatch):
    monkeypatch.setattr(store, "_sync_artifacts", lambda *_: write(project.bundle / "index.json", FOREIGN[0]))
    assert project.write(gemm_entry()).attempt().status == 2
    assert (project.bundle / "index.json").read_text() == FOREIGN[0]


@pytest.mark.parametrize(
    "damage", [lambda data: b"\0" * len(data), lambda data: data.replace(b"format", b"fovmat"), lambda data: data[:5]]
)
def test_a_damaged_index_of_ours_is_repaired(project, damage):
    project.write(gemm_entry()).build()
    whole = files_of(project.bundle)
    (project.bundle / "index.json").write_bytes(damage(whole["index.json"]))
    project.build()
    assert files_of(project.bundle) == whole


def test_a_stored_index_is_ours_without_its_artifacts(project):
    write(project.bundle / "index.json", (DATA / "format-1/index.json").read_text())
    project.write(gemm_entry()).build()
    assert len(cubinet.load(project.bundle).find()) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"loss.csv": "1"},
        {"meta.json": json.dumps({"id": RUN})},
        {"kernel.so": "mine", "kernel.cubin": "mine"},
        {"meta.json/inside": "1"},
        {},
    ],
)
def test_clean_leaves_a_folder_that_only_has_an_ids_name(project, files):
    project.write(gemm_entry()).build()
    for home in (project.bundle, project.cache):
        (home / RUN).mkdir()
        for name, text in files.items():
            write(home / RUN / name, text)
    before = files_of(project.folder)
    assert clean(project.bundle, "--cache", project.cache) == {"removed": 0}
    assert files_of(project.folder) == before and (project.cache / RUN).is_dir()


def test_clean_leaves_what_was_put_beside_an_artifacts_files_and_follows_no_link(project):
    project.write(gemm_entry()).build()
    (folder,) = project.cache.iterdir()
    write(folder / "notes.txt", "mine")
    (project.cache / RUN).symlink_to(project.bundle / folder.name)
    before = files_of(project.bundle)
    assert clean("--cache", project.cache) == {"removed": 1}
    assert files_of(folder) == {"notes.txt": b"mine"} and files_of(project.bundle) == before


@pytest.mark.parametrize("left", [["kernel.so"], ["kernel.cubin"], ["meta.json"], ["kernel.so", "kernel.cubin"]])
def test_clean_removes_what_an_interrupted_build_left(compiled, tmp_path, left):
    shutil.copytree(compiled.cache, tmp_path / "cache")
    for path in tmp_path.glob("cache/*/*"):
        if path.name not in left:
            path.unlink()
    assert clean("--cache", tmp_path / "cache") == {"removed": 3} and not any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("damage", DAMAGE)
def test_clean_removes_an_artifact_whose_record_is_damaged(compiled, tmp_path, damage):
    shutil.copytree(compiled.cache, tmp_path / "cache")
    for path in tmp_path.glob("cache/*/meta.json"):
        DAMAGE[damage](path)
    assert clean("--cache", tmp_path / "cache") == {"removed": 3}


def test_clean_checks_its_cache_before_it_touches_the_bundle(project):
    project.write(gemm_entry()).build()
    project.write(gemm_entry(dtype="float16")).build()
    before = files_of(project.bundle)
    assert command("clean", project.bundle, "--cache", project.bundle).status == 2
    assert files_of(project.bundle) == before


SERVER = """
import sys, cubinet
kernels = cubinet.load(sys.argv[1])
print("open", flush=True)
input()
print([kernels.catalog.library(each).name for each in kernels.find()], flush=True)
input()
"""


def test_a_running_server_survives_rebuilds_and_cleaning(project):
    project.write(gemm_entry()).build()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, project.bundle], **pipes) as server:
        assert server.stdout.readline() == "open\n"
        for dtype in ("float16", "int8"):
            project.write(gemm_entry(dtype=dtype)).build()
        assert clean(project.bundle) == {"removed": 1, "in_use": 1}
        assert "kept 1 for a running process" in command("clean", project.bundle).out
        print(file=server.stdin, flush=True)
        assert server.stdout.readline() == "['kernel.so']\n"
        server.kill()
    assert clean(project.bundle) == {"removed": 1}
    (artifact,) = cubinet.load(project.bundle).find()
    assert {path.name for path in project.bundle.iterdir()} == {"index.json", artifact.id}


def test_a_rebuild_with_no_server_leaves_no_trace_of_the_old_index(project):
    project.write(gemm_entry()).build()
    assert len(list(Catalog([Bundle(project.bundle)]).artifacts())) == 1
    gc.collect()
    project.write(gemm_entry(dtype="float16")).build()
    assert not list(project.bundle.glob(".*")) and not list(project.cache.glob(".*"))


def test_all_is_on_the_disk_before_the_index_is_renamed_and_only_then(project, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(Path(new).name) or replace(old, new))
    project.write(gemm_entry()).build()
    renamed, folder = events.index("index.json"), project.bundle.stat().st_ino
    assert {path.stat().st_ino for path in project.bundle.rglob("*")} | {folder} <= set(events[:renamed])
    assert events[renamed + 1 :] == [folder]
    events.clear()
    project.build()
    assert events == []


def test_locks_are_as_nfs_needs_them(project, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        descriptor = file if isinstance(file, int) else file.fileno()
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        sound.append(stat.S_ISREG(os.fstat(descriptor).st_mode) and (is_writable or not operation & fcntl.LOCK_EX))
        real(file, operation)

    sound = []
    monkeypatch.setattr(fcntl, "flock", flock)
    for dtype in ("float16", "int8"):
        project.write(gemm_entry(dtype=dtype)).build()
    assert clean(project.bundle, "--cache", project.cache) == {"removed": 2}
    assert sound and all(sound)


def test_cleaning_waits_for_a_build(project):
    project.write(gemm_entry()).build()
    cleaner = threading.Thread(target=clean, args=("--cache", project.cache))
    with store.shared_with_builds(project.cache):
        cleaner.start()
        cleaner.join(0.5)
        assert cleaner.is_alive() and list(project.cache.glob("*/kernel.so"))
    cleaner.join()
    assert not any(project.cache.iterdir())


def test_a_lock_excludes_although_its_file_comes_and_goes(tmp_path):
    def count():
        for _ in range(100):
            with disk.locked(tmp_path / "lock", exclusive=True):
                counter.write_text(str(int(counter.read_text()) + 1))

    counter = write(tmp_path / "counter", "0")
    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert files_of(tmp_path) == {"counter": b"400"}


def test_a_read_only_cache_serves_a_build(project, monkeypatch):
    project.write(gemm_entry()).build()
    monkeypatch.setattr(os, "access", lambda *asked: asked != (project.cache, os.W_OK))  # root ignores modes
    before = project.cache.stat().st_mtime_ns
    assert project.build()["cached"] == 1 and project.cache.stat().st_mtime_ns == before
