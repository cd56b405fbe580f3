"""The last release, taken from git's history, and a small bundle made by its own builder.

`python -m tests.released.release FOLDER` leaves in FOLDER what a GPU host needs, since that has neither the history
nor a compiler: `bundle/`, and the release's `README.md` and `docs/`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "4d28f36"
MISSING = f"this checkout's history lacks the release, commit {COMMIT}; `git fetch --unshallow` brings it"
WITH_PYTHON = ["README.md", "docs/api.md", "docs/serving.md"]  # the pages whose examples run on a GPU
HERE = Path(__file__).parent
ROOT = HERE.parents[1]

# These are the release's own module names.
_COMMAND = """
import sys
from cubinet_aot import cli, pool

assert cli.__file__.startswith({source!r}), f"{{cli.__file__}} is not the release"
if {fake}:
    pool.WORKER = [sys.executable, "-P", {source!r} + "/tests/fake_worker.py"]
cli.run()
"""


def is_in_history():
    return (
        subprocess.run(["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"], cwd=ROOT, capture_output=True).returncode == 0
    )


def pages(folder):
    return [folder / "README.md", *sorted(folder.glob("docs/*.md"))]


class Release:
    """The release's source, unpacked into the folder `source`."""

    def __init__(self, source):
        self.source = source
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)

    def command(self, *arguments, fake=False):
        """What its `cubinet` prints. With `fake`, a build does everything but compile."""
        code = _COMMAND.format(source=str(self.source), fake=fake)
        path = os.pathsep.join(str(self.source / folder) for folder in ("loader", "aot"))
        done = subprocess.run(
            [sys.executable, "-P", "-c", code, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": path},
            cwd=self.source,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def build_bundle(self, bundle):
        """Compiles kernels.toml and the release's custom example."""
        self.command("build", HERE / "kernels.toml", self.source / "examples/add.toml", "-o", bundle)
        return bundle


def main(folder):
    if not is_in_history():
        print(f"skipped {folder}: {MISSING}")
        return
    with tempfile.TemporaryDirectory() as source:
        release = Release(Path(source))
        release.build_bundle(folder / "bundle")
        shutil.copy(release.source / "README.md", folder)
        shutil.copytree(release.source / "docs", folder / "docs", dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
