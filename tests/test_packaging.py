"""The base package, as a server would install it. This needs a package index."""

import os
import subprocess
import sys
import venv

from tests.support import ROOT

OPEN = """
import importlib.util, sys
import cubinet
from cubinet.format.view import View

x = View.dense((64, 64), "bfloat16")
print(cubinet.__file__.startswith(sys.prefix), len(cubinet.load(sys.argv[1]).find("linear", x, x, arch="sm_90")))
print([name for name in ("cutlass", "nvidia_cutlass_dsl", "torch", "typer") if importlib.util.find_spec(name)])
"""


def test_the_wheel_opens_a_bundle_with_no_compiler(compiled, tmp_path):
    def run(*arguments, status=0):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    pip, python = (sys.executable, "-m", "pip"), tmp_path / "venv/bin/python"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("cubinet-*-py3-none-any.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    run(*pip, "--python", python, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
    assert run(python, "-c", OPEN, compiled.bundle).stdout == "True 2\n[]\n"
    assert "install cubinet[cli]" in run(python.with_name("cubinet"), "list", compiled.bundle, status=1).stderr
