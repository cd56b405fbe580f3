"""A user's kernel, with the real compiler: all that it reads is in its id or refused, and it launches on its stream."""

import base64
import hashlib
import os

import pytest

import cubinet
from cubinet_aot.build.plan import plan
from tests.support import PYTHONPATH, Project, gemm_entry, write

MANIFEST = """\
[[custom]]
name = "fill"
arch = "sm_90a"
entry = "fill.py:fill"
operands = [{ name = "n", dtype = "int32" }, { name = "out", dtype = "float32", shape = ["M"], written = true }]
"""
LAUNCH = "kernel(out).launch(grid=[1, 1, 1], block=[32, 1, 1]{})"
ON_ITS_STREAM = LAUNCH.format(", stream=stream")
SOURCE = """\
import os
from pathlib import Path
import cutlass
from cutlass import cute
{head}

@cute.kernel
def kernel(out):
    {body}

@cute.jit
def fill(n, out, stream):
    {host}
"""


@pytest.fixture
def fill(tmp_path):
    """Writes the kernel, and returns its project."""

    def make(head="VALUE = 1", body="out[0] = cutlass.Float32(VALUE)", host=ON_ITS_STREAM):
        project = Project(tmp_path / "project").write(MANIFEST)
        write(project.folder / "fill.py", SOURCE.format(head=head, body=body, host=host))
        return project

    return make


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path of the build and of its workers."""
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([PYTHONPATH, str(tmp_path / "site")]))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def install(site, name, text, requires=()):
    digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
    write(site / name / "__init__.py", text)
    write(site / f"{name}-1.dist-info/RECORD", f"{name}/__init__.py,sha256={digest},{len(text)}")
    write(
        site / f"{name}-1.dist-info/METADATA", f"Name: {name}", "Version: 1", *map("Requires-Dist: {}".format, requires)
    )


def cubin(project):
    project.build()
    (artifact,) = cubinet.load(project.bundle).find()
    return (project.bundle / artifact.id / "kernel.cubin").read_bytes()


def refusal(project):
    result = project.attempt()
    assert result.status == 1 and not (project.bundle / "index.json").exists()
    return result.err


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        ("from outside import VALUE", "fill.py:5 imports outside from"),
        ("try:\n    from outside import VALUE\nexcept Exception:\n    VALUE = 1", "fill.py:6 imports outside from"),
        ("VALUE = int(os.environ.get('FILL', 1))", "fill.py:5 reads the environment variable FILL"),
        ("VALUE = len(dict(os.environ))", "reads the environment,"),
        ("VALUE = int(Path(__file__).with_name('value.txt').read_text())", "reads the file value.txt"),
        ("VALUE = int(Path('value.txt').exists())", "reads the file value.txt"),
        ("import numpy\nVALUE = float(numpy.loadtxt('{site}/value.txt'))", "site/value.txt"),
        ("import runpy\nVALUE = runpy.run_path('{site}/outside.py')['VALUE']", "site/outside.py"),
        ("VALUE = len(os.listdir())", "lists a folder"),
        ("VALUE = os.system('true')", "runs another program"),
    ],
)
def test_what_the_id_cannot_cover_is_refused(fill, site, head, cause):
    project = fill(head.format(site=site))
    write(site / "outside.py", "VALUE = 2")
    for folder in (site, project.folder):
        write(folder / "value.txt", "2")
    error = refusal(project)
    assert cause in error and "which the kernel's id cannot cover" in error and "Traceback" not in error


def test_a_read_while_the_kernel_is_traced_is_refused(fill):
    error = refusal(fill(body="out[0] = cutlass.Float32(int(os.getenv('FILL', '1')))"))
    assert "fill.py:9 reads the environment variable FILL" in error


def test_a_module_that_appears_on_the_path_does_not_leave_the_old_artifact_in_use(fill, site):
    project = fill("try:\n    from outside import VALUE\nexcept ImportError:\n    VALUE = 1")
    (before,) = plan([project.manifest]).jobs
    write(site / "outside.py", "VALUE = 2")
    os.utime(site, (0, 0))  # Python keeps a folder's listing while its time stands
    assert plan([project.manifest]).jobs[0].id != before.id


def test_an_installed_package_is_in_the_id_with_its_requirements(fill, site, monkeypatch):
    project = fill("from front import VALUE")
    install(site, "front", "import os, back\nVALUE = back.VALUE + int(os.environ.get('FILL', 0))", ["back"])
    install(site, "back", "VALUE = 1")
    monkeypatch.setenv("FILL", "1")
    first = cubin(project)
    assert project.build()["compiled"] == 0
    monkeypatch.delenv("FILL")
    install(site, "back", "VALUE = 2")  # the same sum as before, had the package seen the variable
    assert cubin(project) != first


def test_a_folder_beside_the_file_is_built_from(fill):
    project, cubins = fill("from config.sizes import VALUE"), set()
    for value in (1, 2):
        write(project.folder / "config/sizes.py", f"VALUE = {value}")
        cubins.add(cubin(project))
    assert len(cubins) == 2


def test_a_package_that_is_linked_beside_the_file_is_built_from(fill, site):
    project, cubins = fill("from outside.sizes import VALUE"), set()
    (project.folder / "outside").symlink_to(write(site / "outside/__init__.py").parent)
    for value in (1, 2):
        write(site / "outside/sizes.py", f"VALUE = {value}")
        cubins.add(cubin(project))
    assert len(cubins) == 2


def test_ordinary_python_builds(fill):
    head = """\
import dataclasses, functools, logging, sys, typing, warnings, zoneinfo
import cuda.bindings.driver as cuda
import cutlass.pipeline
import numpy
from cubinet_aot.kernels.common import ptx

sys.path.insert(0, str(Path(__file__).resolve().parent))
os.environ.setdefault("CUTE_DSL_LOG_LEVEL", "0")
warnings.warn("a remark")
print("loading")

@dataclasses.dataclass
class Sizes:
    value: float = float(numpy.linalg.norm([3, 4]))

VALUE = Sizes().value
if __name__ == "__main__":
    import torch
"""
    project = fill(head)
    assert project.build()["compiled"] == 1
    (job,) = plan([project.manifest]).jobs
    assert {"package numpy", "cubinet_aot.kernels.common.ptx"} <= job.user_code.libraries.keys()


def test_no_job_sees_what_a_users_kernel_left(fill):
    project = fill("assert not hasattr(cutlass, 'LEFT')\ncutlass.LEFT = VALUE = 1\ncute.make_fragment_like = None")
    project.write(MANIFEST.replace('"sm_90a"', '["sm_80", "sm_90a"]'), gemm_entry())
    assert project.build("-j", 1)["compiled"] == 3


@pytest.mark.parametrize(
    "host",
    [
        LAUNCH.format(""),
        LAUNCH.format(", stream=0"),
        f"{ON_ITS_STREAM}\n    if n > 0:\n        {LAUNCH.format('')}",
    ],
)
def test_a_launch_on_another_stream_fails_the_build(fill, host):
    error = refusal(fill(host=host))
    assert "fill:fill launches a kernel on another stream" in error and "Traceback" not in error


@pytest.mark.parametrize(("option", "expected"), [("", 4000), (", smem=8192", 8192), (", smem=4000 + n", 0)])
def test_the_record_has_the_launchs_shared_memory(fill, option, expected):
    lines = [
        "shared = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(1000))",
        "shared[cute.arch.thread_idx()[0]] = out[1]",
        "cute.arch.sync_threads()",
        "out[0] = shared[3]",
    ]
    host = f"for _ in range(n):\n        {LAUNCH.format(', stream=stream' + option)}"
    project = fill(body="\n    ".join(lines), host=host)
    project.build()
    assert cubinet.load(project.bundle).find()[0].resources.shared_memory == expected
