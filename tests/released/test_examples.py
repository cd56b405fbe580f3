"""The release's manifests, tuning files and commands, as its docs give them, under today's builder."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from distributed import LocalCluster

import cubinet
from tests.released.release import WITH_PYTHON, pages
from tests.support import ROOT, code_blocks, command, gemm_entry, start_command, write

# Even with no dashboard, Dask serves its health over HTTP, and by default on every interface.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHIPPED = [
    *(f"manifests/{name}.toml" for name in ("blackwell", "default", "fleet", "moe", "quantized")),
    *(f"examples/{name}.toml" for name in ("add", "broadcasts")),
]
WITH_MANIFESTS = ["custom.md", "epilogues.md", "manifest.md"]
WITH_COMMANDS = ["README.md", "building.md", "serving.md", "tuning.md"]


@pytest.fixture(autouse=True)
def in_a_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


@pytest.fixture
def page(release):
    return {each.name: each for each in pages(release.source)}


def succeed(*arguments):
    result = command(*arguments, "--json")
    assert result.status == 0, result.out + result.err
    return result.json


def names_in(bundle):
    return {each.name for each in cubinet.load(bundle).find()}


def assert_builds_as_before(release, manifest, *options):
    """Returns the names of the variants that must still be built."""
    before, cache = Path("before").absolute(), Path("cache-before").absolute()
    release.command("build", manifest.absolute(), "-o", before, "--cache", cache, *options, fake=True)
    names = {each["name"] for each in json.loads(release.command("list", before, "--json"))}
    assert succeed("build", manifest, "-o", "now", *options)["stale"] == []
    # Today's families may add tiles. Pruning may then keep another of those that no tuning file names.
    if "--prune" in options:
        tables = "".join(path.read_text() for path in manifest.parent.glob("tuning/*.toml"))
        names = {name for name in names if f'"{name.rpartition("/")[2]}"' in tables}
    assert names and names <= names_in("now")
    return names


def command_lines(page):
    lines = [line for block in code_blocks(page, "sh") for line in block.splitlines()]
    return [line.partition("#")[0].strip() for line in lines]


def run_line(line):
    """Returns what `cubinet` reports. Any other command goes to the shell."""
    program, *arguments = shlex.split(line)
    return succeed(*arguments) if program == "cubinet" else subprocess.run(line, shell=True, check=True)


def assert_reaches_for_the_gpu(line):
    """Tuning accepts the line and its files, and stops only for want of a GPU."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = start_command(*shlex.split(line)[1:], env=environment, stderr=subprocess.PIPE, text=True)
    assert "there is no GPU" in process.communicate()[1]


def test_no_example_is_left_out(release, page):
    shipped = [*release.source.glob("manifests/*.toml"), *release.source.glob("examples/*.toml")]
    assert {str(each.relative_to(release.source)) for each in shipped} == set(SHIPPED)
    assert [name for name in page if code_blocks(page[name], "toml")] == WITH_MANIFESTS
    assert [name for name in page if code_blocks(page[name], "sh")] == WITH_COMMANDS
    assert [each for each in page.values() if code_blocks(each, "python")] == [
        release.source / name for name in WITH_PYTHON
    ]


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_manifest(release, name):
    assert_builds_as_before(release, release.source / name)


@pytest.mark.parametrize("name", ["default", "quantized"])
def test_the_shipped_tuning_files_keep_the_same_winners(release, name):
    manifest = release.source / f"manifests/{name}.toml"
    assert_builds_as_before(release, manifest, "--prune")
    assert succeed("build", manifest, "-o", "now", "--prune")["pruned"] > 0


@pytest.mark.parametrize("name", WITH_MANIFESTS)
def test_a_manifest_in_the_docs(release, page, name):
    shutil.copy(release.source / "examples/add.py", ".")
    for title in re.findall(r'```python title="(.*)"', page[name].read_text()):
        write(Path(title), *code_blocks(page[name], f'python title="{title}"'))
    (block,) = code_blocks(page[name], "toml")
    assert_builds_as_before(release, write(Path("kernels.toml"), block))


def test_the_tuning_file_in_the_docs(release, page):
    write(Path("tuning/nvidia-h200.toml"), *code_blocks(page["tuning.md"], "text"))
    entry = gemm_entry(dtype="float16", epilogue="bias", family=None, tile=None)
    kept = assert_builds_as_before(release, write(Path("kernels.toml"), entry), "--prune")
    assert any("128x256x64_cooperative" in name for name in kept)


def test_the_readmes_make_targets(page):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, ".")
    artifacts, test = (
        subprocess.run([*shlex.split(line), "--dry-run"], capture_output=True, text=True, check=True).stdout
        for line in command_lines(page["README.md"])
    )
    assert "cubinet build" in artifacts and "pytest" in test


def test_the_serving_guide(release, page, released_bundle):
    write(Path("config.json"), json.dumps(LLAMA))
    init, build, check, tune, prune, pack = command_lines(page["serving.md"])
    assert run_line(init)["layers"] > 0
    assert run_line(build)["compiled"] > 0
    assert run_line(check)["gaps"] == []
    assert_reaches_for_the_gpu(tune)
    shutil.copytree(release.source / "manifests/tuning", "tuning")  # in place of what it would have written
    report = run_line(prune)
    assert report["pruned"] > 0 and report["compiled"] == 0
    # Packing reads each cubin, so it needs real ones.
    shutil.rmtree("bundle")
    shutil.copytree(released_bundle, "bundle")
    assert Path(run_line(pack)["wheel"]).is_file()


def test_the_tuning_guide(release, page):
    shutil.copytree(release.source / "manifests", "manifests")
    tune, build = command_lines(page["tuning.md"])
    assert run_line(build)["stale"] == []
    assert_reaches_for_the_gpu(tune)


@pytest.fixture
def building_guide(page):
    """Its lines, beside a manifest of eight variants."""
    write(
        Path("kernels.toml"), gemm_entry(dtype=["bfloat16", "float16"], epilogue=["none", "bias", "linear", "residual"])
    )
    return command_lines(page["building.md"])


def test_shards(building_guide):
    shard, merge, assemble = building_guide[:3]
    for number in "1234":
        assert run_line(shard.replace("1", number))["compiled"] == 2
    run_line(merge)
    report = run_line(assemble)
    assert (report["compiled"], report["cached"]) == (0, 8)


def test_a_cluster(building_guide):
    """Dask's own two commands give way to a cluster in this process, on a port that is free."""
    _, _, build = building_guide[3:]
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", "scheduler_kwargs": LOOPBACK}
    with LocalCluster(
        host="127.0.0.1", dashboard_address=None, worker_dashboard_address="127.0.0.1:0", **options
    ) as cluster:
        assert "tcp://127.0.0.1:8786" in build
        assert run_line(build.replace("tcp://127.0.0.1:8786", cluster.scheduler_address))["compiled"] == 8
