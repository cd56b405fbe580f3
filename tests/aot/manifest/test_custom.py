"""`[[custom]]` entries: what a manifest may declare, what rebuilds, and what a call is checked against."""

import shutil

import pytest
import torch

import cubinet
from tests.support import ROOT, command, meta, synthetic_bundle, write

MANIFEST = (ROOT / "examples/add.toml").read_text()
SOURCE = (ROOT / "examples/add.py").read_text()


@pytest.fixture
def add(project):
    write(project.folder / "add.py", SOURCE)
    return project.write(MANIFEST)


def floats(*shape):
    return meta(*shape, dtype=torch.float32)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"add.py:add"', '"gone.py:add"', "gone.py: No such file"),
        ('"add.py:add"', '"add.py:subtract"', "has no function subtract"),
        ('"add.py:add"', '"add"', 'is not "FILE.py:function"'),
        (", written = true", "", "at least one with written = true"),
        ('name = "y"', 'name = "x"', "need different names"),
        ('"y", dtype = "float32"', '"y", dtype = "float33"', "operands: y: 'float33' is not one of"),
        ("parameters =", "parameter =", "unknown field `parameter`"),
        ("{ M = 128, N = 4 }", "{ M = 128 }", "each of tune must name, the symbols M, N"),
        ("[[custom]]", MANIFEST.partition("\n")[2] + "[[custom]]", "the name is already that of"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_compiles(add, old, new, message):
    result = add.write(MANIFEST.replace(old, new)).attempt()
    assert result.status == 2 and message in result.err and "[[custom]] 'add'" in result.err
    assert not add.bundle.exists()


def test_only_a_change_of_code_rebuilds(add):
    write(add.folder / "sizes.py", "WARP = 32")
    write(add.folder / "add.py", "import sizes", SOURCE)
    assert add.build()["compiled"] == 3
    write(add.folder / "add.py", "# A comment.", "import sizes", SOURCE)
    assert add.build()["compiled"] == 0
    write(add.folder / "sizes.py", "WARP = 64")
    assert add.build()["compiled"] == 3
    assert add.write(MANIFEST.replace("512]", "512, 1024]")).build()["compiled"] == 1


@pytest.mark.parametrize(
    ("statement", "file"),
    [
        ("import config.sizes", "config/sizes.py"),
        ("from config import sizes", "config/sizes.py"),
        ("from config.sizes import WARP", "config/sizes.py"),
        ("from config import front", "config/sizes.py"),
        ("from config.package import WARP", "config/package/__init__.py"),
        ("def later():\n    import config.sizes", "config/sizes.py"),
    ],
)
def test_a_folder_without_an_init_file_is_in_the_identity(add, statement, file):
    write(add.folder / "config/front.py", "from .sizes import WARP")
    write(add.folder / "add.py", statement, SOURCE)
    for warp in (32, 64):
        write(add.folder / file, f"WARP = {warp}")
        assert add.build()["compiled"] == 3
    write(add.folder / "config/unused.py", "not even Python")
    assert add.build()["compiled"] == 0


def test_one_name_cannot_have_two_definitions(add, tmp_path):
    first = synthetic_bundle(tmp_path / "first", add.manifest)
    assert len(cubinet.load(first, shutil.copytree(first, tmp_path / "twin")).find("run")) == 3
    write(add.folder / "add.py", SOURCE.replace("x[at] + y[at]", "x[at] - y[at]"))
    with pytest.raises(cubinet.BundleError, match="custom add kernel has different definitions"):
        cubinet.load(first, synthetic_bundle(tmp_path / "second", add.manifest))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("add", floats(4, 8), floats(4, 8)), cubinet.ArgumentError, r"takes \(x, y, out\), and got 2"),
        (("add", floats(4, 8), 1.5, floats(4, 8)), cubinet.ArgumentError, "y must be a tensor"),
        (("add", floats(4, 8), meta(4, 8), floats(4, 8)), cubinet.ArgumentError, "y is bfloat16"),
        (("add", floats(4, 8), floats(4, 9), floats(4, 8)), cubinet.ArgumentError, r"y has shape \(4, 9\)"),
        (("add", floats(4, 8), floats(4, 8), floats(1, 8).expand(4, 8)), cubinet.ArgumentError, "out"),
        (("add", floats(8, 4).T, floats(4, 8), floats(4, 8)), cubinet.NoKernelError, "needs x row-major"),
        (("sum", floats(4, 8)), cubinet.NoKernelError, "they have add"),
    ],
)
def test_a_call_is_checked_against_the_declaration(add, args, error, message):
    with pytest.raises(error, match=message):
        cubinet.load(synthetic_bundle(add.bundle, add.manifest)).plan("run", *args, arch="sm_90")


def test_the_commands_take_a_users_kernel(tmp_path):
    bundle = tmp_path / "bundle"
    built = command("build", ROOT / "examples/add.toml", "-o", bundle, "--cache", tmp_path / "cache", "--only", "*256*")
    assert built.status == 0, built.err
    assert "THREADS_PER_BLOCK_256" in command("list", bundle).out
    assert command("verify", bundle, "--json").json == {"artifacts": 1, "run": 0, "faults": []}
    assert command("pack", bundle, "--name", "add", "-o", tmp_path, "--json").json["artifacts"] == 1
