"""The docs' manifests expand, their links lead somewhere, and their tables are whole."""

import re
import shutil

import pytest

from cubinet.epilogue.built_in import BUILT_IN
from cubinet.epilogue.operations import OPERATIONS
from cubinet_aot.families.kinds import KINDS
from cubinet_aot.manifest import expansion as manifest
from cubinet_aot.manifest import workload
from tests.support import PAGES, ROOT, code_blocks, write


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "toml")], ids=lambda page: page.name)
def test_the_manifests_expand(page, tmp_path):
    shutil.copy(ROOT / "examples/add.py", tmp_path)
    for name in re.findall(r'```python title="(.*)"', page.read_text()):
        write(tmp_path / name, *code_blocks(page, f'python title="{name}"'))
    for block in code_blocks(page, "toml"):
        path = write(tmp_path / "kernels.toml", block)
        assert manifest.expand([path]).variants
        assert bool(workload.cases([path])) == ("[[workload]]" in block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    assert [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("epilogues.md", [*BUILT_IN, *(each.spelling for each in OPERATIONS.values())]),
        ("manifest.md", [*KINDS["gemm"].keys, *KINDS["copy"].keys, *workload.KEYS]),
    ],
)
def test_everything_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
