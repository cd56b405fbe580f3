"""The commands that report on a bundle, and how all of them print and exit."""

import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest

import cubinet
from tests.support import DAMAGE, command, files_of, gemm_entry, run_python, start_command, write


@pytest.fixture
def bundle(compiled, tmp_path):
    return shutil.copytree(compiled.bundle, tmp_path / "copied")


@pytest.fixture
def hopper(compiled):
    return cubinet.load(compiled.bundle).find(where=lambda each: each.family == "hopper")[0]


def test_list(bundle, hopper):
    header, *rows = [line.split() for line in command("list", bundle).out.splitlines()]
    assert header == ["id", "registers", "shared", "name"] and len(rows) == 3
    assert [hopper.id, str(hopper.resources.registers), str(hopper.resources.shared_memory), hopper.name] in rows
    assert [each["id"] for each in command("list", bundle, "--json").json] == [row[0] for row in rows]
    assert [each["id"] for each in command("list", bundle, "--only", "hop*", "--json").json] == [hopper.id]


def test_show_takes_a_name_an_id_or_its_start(bundle, hopper):
    for wanted in (hopper.name, hopper.id, hopper.id[:8], "hopper"):
        assert command("show", bundle, wanted, "--json").json["id"] == hopper.id
    assert command("show", bundle, hopper.id).json["design"]["tile"][:2] == [128, 64]


def test_only_and_show_take_a_name_that_looks_like_a_glob(project):
    project.write(gemm_entry(name="layers[0]")).build("--only", "layers[0]")
    (artifact,) = cubinet.load(project.bundle).find()
    assert command("show", project.bundle, artifact.name).json["id"] == artifact.id


@pytest.mark.parametrize(("wanted", "count"), [("nothing", 0), ("warp_*", 2)])
def test_show_needs_exactly_one_match(bundle, wanted, count):
    result = command("show", bundle, wanted)
    assert result.status == 2 and f"matches {count} artifacts" in result.err


def test_verify_passes_a_whole_bundle(bundle):
    assert command("verify", bundle)[:2] == (0, f"{bundle}: 3 artifacts, 0 faults\n")
    assert command("verify", bundle, "--json").json == {"artifacts": 3, "run": 0, "faults": []}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["kernel.so", "kernel.cubin", "meta.json"])
def test_verify_names_a_damaged_file(bundle, hopper, name, damage):
    DAMAGE[damage](path := bundle / hopper.id / name)
    result = command("verify", bundle, "--json")
    (fault,) = result.json["faults"]
    assert result.status == 1 and str(path) in fault


def test_verify_compares_the_index_with_the_files(bundle):
    write(bundle / "index.json", (bundle / "index.json").read_text().replace('"arch":"sm_90a"', '"arch":"sm_80"', 1))
    result = command("verify", bundle)
    assert (
        result.status == 1 and "differs from" in result.out and "is for sm_90, and the index says sm_80" in result.out
    )


def test_explain(bundle, hopper):
    result = command("explain", bundle, 256, 512, 128, "--dtype", "bf16", "--batch", 2, "--json")
    assert result.status == 0 and len(result.json["artifacts"]) == 2 and hopper.id in result.json["artifacts"]
    text = command("explain", bundle, 256, 512, 128).out
    assert "M=256 N=512 K=128" in text and "chosen by the cost model" in text and "rejected:\n  fused/" in text


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ((8, 8, 8, "--b-layout", "row"), 1, 'b_layout = "row"'),
        ((8, 8, 8, "--arch", "sm_70"), 1, "no kernels for this architecture"),
        ((0, 8, 8), 0, "nothing is launched"),
        ((8, 8, 8, "--dtype", "bfloat"), 2, "did you mean bfloat16?"),
        ((8, 8, 8, "--out-dtype", "int32"), 2, "not int32"),
        ((8, 8, 8, "--arch", "hopper"), 2, "sm_90"),
    ],
)
def test_explain_exits_by_its_answer(bundle, arguments, status, text):
    result = command("explain", bundle, *arguments)
    assert result.status == status and text in result.out + result.err


def test_clean_removes_only_unlisted_artifacts_and_leftovers(project):
    project.write(gemm_entry(dtype=["bfloat16", "float16"])).build()
    project.write(gemm_entry()).build()
    (kept,) = cubinet.load(project.bundle).find()
    for name in ("README.md", "notes/a.txt", ".partial-0123456789abcdef"):
        write(project.bundle / name, "text")
    assert command("clean", project.bundle, "--json").json == {"removed": 1}
    assert {path.name for path in project.bundle.iterdir()} == {"index.json", kept.id, "README.md", "notes"}
    assert len(list(project.cache.iterdir())) == 2
    assert command("clean", project.bundle, "--cache", project.cache).out == "removed 1 artifacts\n"
    assert [path.name for path in project.cache.iterdir()] == [kept.id]
    assert command("clean", "--cache", project.cache).status == 0 and not any(project.cache.iterdir())


def test_clean_deletes_nothing_when_in_doubt(bundle):
    before = files_of(bundle)
    assert command("clean").status == command("clean", "--cache", bundle).status == 2
    assert files_of(bundle) == before
    DAMAGE["halved"](bundle / "index.json")
    assert command("clean", bundle).status == 1 and files_of(bundle).keys() == before.keys()


@pytest.mark.parametrize("arguments", [["list"], ["show", "x"], ["verify"], ["explain", 1, 1, 1], ["clean"]])
def test_a_missing_bundle_exits_1(tmp_path, arguments):
    result = command(arguments[0], tmp_path / "absent", *arguments[1:])
    assert (result.status, result.out) == (1, "") and str(tmp_path / "absent") in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["compile"], ["build"], ["build", "m.toml", "-j", 0], ["list", ".", "--what"]])
def test_bad_usage_exits_2(arguments):
    result = command(*arguments)
    assert result.status == 2 and "Usage: cubinet" in result.err


def test_output_is_utf_8_in_any_locale(project, monkeypatch):
    project.write(gemm_entry(name="données")).build()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    shown = run_python("from cubinet_aot.__main__ import main; main()", "list", project.bundle, "--json")
    assert json.loads(shown)[0]["name"].startswith("données/")


def test_progress_is_plain_lines_without_a_terminal(project):
    result = project.write(gemm_entry(name="n", dtype=["bfloat16", "float16"])).attempt("--json")
    assert [line.partition("/warp_")[0] for line in result.err.splitlines()] == ["[1/2] n", "[2/2] n"]
    assert "\x1b" not in result.err and result.json["compiled"] == 2


def test_progress_is_a_bar_on_a_terminal(project):
    project.write(gemm_entry(dtype=["bfloat16", "float16"]))
    (ours, theirs), shown = pty.openpty(), b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with start_command(*project.arguments("--json"), stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that its other end has closed
            while data := os.read(ours, 4096):
                shown += data
        os.close(ours)
        assert json.load(process.stdout)["compiled"] == 2
    assert b"compiling" in shown and b"\x1b[" in shown and b"2/2" in shown and b"[1/2]" not in shown


def test_what_an_epilogue_prints_stays_out_of_the_json(project):
    lines = "from cubinet.epilogue import epilogue", "print('loading')", "@epilogue()", "def loud(accum):"
    write(project.folder / "e.py", *lines, "    print('tracing')", "    return accum * 2")
    result = project.write(gemm_entry(epilogue="e.py:loud")).attempt("--json")
    assert result.json["variants"] == 1 and result.err.startswith("loading\ntracing\n")
