"""The docs' manifests expand, their links lead somewhere, and their tables are whole."""

import re
import shutil

import pytest

import cubinet
from cubinet.epilogue.built_in import BUILT_IN
from cubinet.epilogue.operations import OPERATIONS
from cubinet.ops.methods import SPECS
from cubinet.torch import private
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    assert [link for link in re.findall(r"\]\(([^)#]+)", page.read_text()) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("epilogues.md", [*BUILT_IN, *(each.spelling for each in OPERATIONS.values())]),
        ("manifest.md", [*KINDS["gemm"].keys, *KINDS["copy"].keys, *workload.KEYS, *SPECS]),
        ("api.md", [name for name in cubinet.__all__ if name[0].isupper() and name != "Error"]),
    ],
)
def test_everything_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_private_name_of_torch_is_listed():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Private names of torch")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    looked_up = {each.path.replace(":", ".") for each in vars(private).values() if isinstance(each, private.Private)}
    source = "".join(path.read_text() for path in (ROOT / "loader").rglob("*.py"))
    markers = re.findall(r"\.(_\w*dynamo\w+) = ", source)
    assert set(re.findall(r"`(.*?)`", first_cells)) == {*looked_up, *markers}


def test_no_other_module_uses_one():
    others = [path for path in (ROOT / "loader").rglob("*.py") if path.name != "private.py"]
    assert [path.name for path in others if re.search(r"\btorch(\.\w+)*(\.| import )_[A-Za-z]", path.read_text())] == []
